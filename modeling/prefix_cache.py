"""Keeps the keys, values and final states of recent tokens across requests, within a size in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

from modeling.tree import Path, Tree

ROOT = -1


class PrefixCache:
    """A trie of tokens, each in a slot. A token is always newer than its descendants, so leaves go first."""

    def __init__(self, size_bytes: int, token_bytes: int) -> None:
        self.capacity = size_bytes // token_bytes
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()  # (parent's slot, token) -> slot
        self._pools: dict[Hashable, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools.values())

    def known(self, path: Path) -> int:
        """How many of the path's first tokens are here."""
        slot: int | None = ROOT
        for count, token in enumerate(path):
            if (slot := self._slots.get((slot, token))) is None:  # type: ignore[arg-type]
                return count
        return len(path)

    def claim(self, tree: Tree) -> tuple[np.ndarray, np.ndarray]:
        """A slot for each token of `tree`, and the tokens that the caller must now compute and `store`."""
        tokens, positions = tree.tokens.tolist(), tree.positions.tolist()
        parents, keys = [], []
        slots: list[Any] = []  # None until a fresh token has one
        path: list[int] = []  # the tokens from the root to the current one
        for index, (token, position) in enumerate(zip(tokens, positions, strict=True)):
            del path[position:]
            parents.append(path[-1] if path else None)
            path.append(index)
            keys.append((ROOT if position == 0 else slots[path[-2]], token))
            slots.append(self._slots.pop(keys[-1], None))  # out of eviction's reach until it is put back
        fresh = [index for index, slot in enumerate(slots) if slot is None]
        used = len(self._slots) + len(tree) - len(fresh)
        for offset, index in enumerate(fresh):
            free = used + offset
            slots[index] = free if free < self.capacity else self._slots.popitem(last=False)[1]
            if (parent := parents[index]) is not None:
                keys[index] = slots[parent], tokens[index]
        self._slots.update(zip(reversed(keys), reversed(slots), strict=True))
        return np.array(slots, dtype=np.int64), np.array(fresh, dtype=np.int64)

    def store(self, name: Hashable, slots: Tensor, values: Tensor) -> Tensor:
        """Writes `values` [tokens, ...] to their slots in the pool `name`, and returns the whole pool."""
        return self.reserve(name, values).index_copy_(0, slots, values)

    def reserve(self, name: Hashable, like: Tensor) -> Tensor:
        """The pool `name`, which stays where it is for as long as the cache lives."""
        if name not in self._pools:
            # Zeros, so that the pages are faulted in now and not in the middle of later requests.
            self._pools[name] = like.new_zeros(self.capacity, *like.shape[1:])
        return self._pools[name]

    def pool(self, name: Hashable) -> Tensor:
        return self._pools[name]

    def clear(self) -> None:
        self._slots.clear()
