"""The running replies as one layout with room to grow, so that a decode step only adds its new tokens."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from modeling.tree.batch import UNUSED, Batch, Layout
from modeling.tree.cache import Cursor

ROOM = 256  # places after each reply: the tokens that one layout lasts, unless a reply joins or leaves


class Branches:
    """Each prompt stands once, followed by its replies. Cursors on the same prompt must be neighbours."""

    def __init__(self, cursors: Sequence[Cursor]) -> None:
        self._cursors = list(cursors)
        slots, positions, ends, runs = [], [], [], []
        size, room = 0, np.full(ROOM, UNUSED)
        for _, group in itertools.groupby(cursors, lambda cursor: id(cursor.prompt)):
            siblings = list(group)
            prompt, prompt_start = siblings[0].prompt, size
            size += len(prompt)
            slots.append(prompt)
            positions.append(np.arange(len(prompt)))
            ends.append(np.full(len(prompt), size + sum(len(cursor.reply) + ROOM for cursor in siblings)))
            for cursor in siblings:
                runs.append((prompt_start, len(prompt), size))
                size += (length := len(cursor.reply) + ROOM)
                slots += [np.array(cursor.reply), room]
                positions.append(len(prompt) + np.arange(length))
                ends.append(np.full(length, size))
        self._layout = Layout(*map(np.concatenate, (slots, positions, ends)))
        self._runs = np.array(runs).T
        self._lengths = np.array([len(cursor.reply) for cursor in cursors])  # of the replies, as laid out
        self._limits = self._lengths + ROOM

    def has_room_for(self, counts: Counter[Cursor]) -> bool:
        """Returns whether these are its cursors, with room for so many more tokens after each."""
        lengths = [len(cursor.reply) + count for cursor, count in counts.items()]
        return self._cursors == list(counts) and bool((self._limits >= lengths).all())

    def grow(self, tokens: Sequence[int], slots: Sequence[int], counts: Sequence[int] | int = 1) -> Batch:
        """Adds the last `counts` tokens of each reply, and returns the batch that computes them."""
        lengths, starts = np.array([len(cursor.reply) for cursor in self._cursors]), self._runs[2]
        for reply in np.flatnonzero(lengths < self._lengths):  # its cursor has gone back
            self._layout.slots[starts[reply] + lengths[reply] : starts[reply] + self._lengths[reply]] = UNUSED
        owners, self._lengths = np.repeat(np.arange(len(lengths)), counts), lengths
        fresh = (starts + lengths)[owners] + np.arange(len(owners)) - owners.searchsorted(owners, "right")
        self._layout.slots[fresh] = slots
        return Batch(np.array(tokens), fresh, self._layout, self._runs[:, owners])
