"""The prefix cache of a model with recurrent layers.

A recurrent state is as large as the keys and values of hundreds of tokens, so only a few tokens keep theirs. A path
goes on from the last of its tokens that has one.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from modeling.tree.batch import Batch
from modeling.tree.cache import Cursor, PrefixCache
from modeling.tree.packing import Path, Tree
from modeling.tree.recurrent import Recurrence, State

LEAST_GAIN = 16  # tokens that a kept state must spare a later path


class RecurrentCache(PrefixCache):
    def __init__(self, size_bytes: int, token_bytes: int, state_bytes: int, generates: bool) -> None:
        """Half the size is for states. A cache that `generates` keeps one at the end of each path, for its replies."""
        super().__init__(size_bytes // 2, token_bytes)
        self.cursor_tokens = state_bytes // token_bytes
        self._most, self._generates = size_bytes // 2 // state_bytes, generates
        self._states: OrderedDict[int, State] = OrderedDict()  # by slot, the least recently used first
        self._running: dict[Cursor, State] = {}

    @property
    def nbytes(self) -> int:
        states = {id(state): state for state in (*self._states.values(), *self._running.values())}
        return super().nbytes + sum(x.nbytes for state in states.values() for pair in state.values() for x in pair)

    def known(self, path: Path) -> int:
        found = self.find(path)
        if len(found) == len(path) and not self._generates:
            return len(path)
        return next((depth for depth in range(len(found), 0, -1) if found[depth - 1] in self._states), 0)

    def admit(self, tree: Tree) -> tuple[np.ndarray, Batch]:
        slots, new = self.claim(tree)
        parents, is_new = tree.parents(), np.isin(np.arange(len(tree)), new)
        has_state = np.array([slot in self._states for slot in slots.tolist()])
        is_fresh, ends = np.zeros(len(tree), bool), np.array([row[-1] for row in tree.rows])
        for row in tree.rows:
            if is_new[row[-1]] or self._generates:
                is_fresh[row[np.flatnonzero(has_state[row]).max(initial=-1) + 1 :]] = True
        fresh = np.flatnonzero(is_fresh)

        # The pass counts only its own tokens. Each other parent stands for its state, and -1 for the root.
        others = np.unique([parent for parent in parents[fresh].tolist() if parent < 0 or not is_fresh[parent]])
        places = np.zeros(len(tree) + 1, np.int64)
        places[fresh], places[others.astype(int)] = np.arange(len(fresh)), -1 - np.arange(len(others))
        starts = [self._use(int(slots[token])) if token >= 0 else {} for token in others.tolist()]

        needed = set(ends.tolist()) if self._generates else set[int]()
        wanted = needed.union(self._worth_keeping(tree, parents, fresh, is_new))
        kept = {token: State() for token in sorted(wanted) if is_fresh[token]}
        self._states |= {int(slots[token]): state for token, state in kept.items()}
        self._trim({int(slots[token]) for token in needed})
        batch = Batch.of(tree, fresh, slots)
        if not len(fresh):
            return slots, batch
        recurrence = Recurrence(places[parents[fresh]], starts, {int(places[t]): state for t, state in kept.items()})
        return slots, replace(batch, recurrence=recurrence)

    def _worth_keeping(self, tree: Tree, parents: np.ndarray, fresh: np.ndarray, is_new: np.ndarray) -> list[int]:
        """Returns tokens at which paths part, where one path ends inside another, or where one leaves the cache."""
        children = np.bincount(parents[parents >= 0], minlength=len(tree))
        is_fork = children > 1
        is_fork[[row[-1] for row in tree.rows if children[row[-1]]]] = True
        is_fork[[parent for parent in parents[is_new].tolist() if parent >= 0 and not is_new[parent]]] = True
        since, gains = dict[int, int](), dict[int, int]()  # tokens since the last state on the way
        for token, parent in zip(fresh.tolist(), parents[fresh].tolist(), strict=True):
            since[token] = since.get(parent, 0) + 1
            if is_fork[token] and since[token] >= LEAST_GAIN:
                gains[token], since[token] = since[token], 0
        return sorted(gains, key=gains.__getitem__, reverse=True)[: max(1, self._most // 2)]

    def _use(self, slot: int) -> State:
        self._states.move_to_end(slot)
        return self._states[slot]

    def _trim(self, needed: set[int]) -> None:
        spare = [slot for slot in self._states if slot not in needed]
        for slot in spare[: max(0, len(self._states) + len(self._running) - self._most)]:
            del self._states[slot]

    def follow(self, prompt: Path, replies: list[Path]) -> list[Cursor]:
        cursors = super().follow(prompt, replies)
        self._running |= {cursor: self._use(cursor.slot) for cursor in cursors}
        return cursors

    def stepping(self, batch: Batch, cursors: Sequence[Cursor]) -> Batch:
        assert len(set(cursors)) == len(cursors), "a state cannot be taken back, so it takes no drafted tokens"
        starts, kept = [self._running[cursor] for cursor in cursors], [State() for _ in cursors]
        self._running.update(zip(cursors, kept, strict=True))
        return replace(batch, recurrence=Recurrence(-1 - np.arange(len(cursors)), starts, dict(enumerate(kept))))

    def release(self, cursor: Cursor) -> None:
        self._states[cursor.slot] = self._running.pop(cursor)
        super().release(cursor)

    def clear(self) -> None:
        super().clear()
        self._states.clear()
        self._running.clear()

    def _evict(self) -> int:
        self._states.pop(slot := super()._evict(), None)
        return slot
