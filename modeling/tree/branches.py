"""The running replies as one layout with room to grow, so that a decode step only adds a token to each."""

import itertools
from collections.abc import Sequence

import numpy as np

from modeling.tree.batch import UNUSED, Batch, Layout
from modeling.tree.cache import Cursor

ROOM = 256  # places after each reply: the steps that one layout lasts, unless a reply joins or leaves


class Branches:
    """Each prompt stands once, followed by its replies. Cursors on the same prompt must be neighbours."""

    def __init__(self, cursors: Sequence[Cursor]) -> None:
        self._cursors, self._steps_left = list(cursors), ROOM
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
        self._next = self._runs[2] + [len(cursor.reply) for cursor in cursors]

    def has_room_for(self, cursors: Sequence[Cursor]) -> bool:
        return self._steps_left > 0 and self._cursors == list(cursors)

    def grow(self, tokens: Sequence[int], slots: Sequence[int]) -> Batch:
        """Adds a token to each reply, and returns the batch that computes them."""
        fresh, self._next = self._next, self._next + 1
        self._layout.slots[fresh] = slots
        self._steps_left -= 1
        return Batch(np.array(tokens), fresh, self._layout, self._runs)
