"""Keeps the keys, values and final states of recent tokens across requests, within a size in bytes."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from modeling.tree.batch import Batch
from modeling.tree.packing import Path, Tree

ROOT = -1


@dataclass(frozen=True, eq=False)
class Cursor:
    """Marks a running reply's place in the cache. Until it is released, no token of its path is evicted."""

    prompt: np.ndarray  # slots; the samples of one request hold the same array
    reply: array  # slots

    @property
    def slot(self) -> int:
        return self.reply[-1] if self.reply else int(self.prompt[-1])


class PrefixCache:
    """Keeps a trie of tokens, each in a slot. Only leaves are evicted, the least recently used first."""

    cursor_tokens = 0  # a running reply takes as much room again as so many tokens

    def __init__(self, size_bytes: int, token_bytes: int) -> None:
        self.capacity = size_bytes // token_bytes
        self._slots: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._keys: dict[int, tuple[int, int]] = {}  # the same, the other way round
        self._holders: dict[int, int] = {ROOT: 1}  # for each slot, its children and the cursors that stand on it
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the slots with no holder, oldest first
        self._pools: dict[Hashable, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools.values())

    def find(self, path: Path) -> list[int]:
        """Returns the slots of as many of the path's first tokens as are here."""
        found, slot = [], ROOT
        for token in path:
            if (slot := self._slots.get((slot, token), ROOT)) == ROOT:
                break
            found.append(slot)
        return found

    def known(self, path: Path) -> int:
        """Returns how many of the path's first tokens need no computing."""
        return len(self.find(path))

    def admit(self, tree: Tree) -> tuple[np.ndarray, Batch]:
        """Returns a slot for each token of `tree`, and the batch that the caller must now compute and `store`."""
        slots, fresh = self.claim(tree)
        return slots, Batch.of(tree, fresh, slots)

    def stepping(self, batch: Batch, cursors: Sequence[Cursor]) -> Batch:
        """Returns the batch of a decode step, with all that its cursors carry."""
        return batch

    def claim(self, tree: Tree) -> tuple[np.ndarray, np.ndarray]:
        """Returns a slot for each token of `tree`, and the tokens that are new."""
        leaves = tree.leaves()
        slots = np.full(len(tree), ROOT)
        held = []
        for row in leaves:  # first hold all that is known, so that making room evicts none of it
            if known := self.find(tuple(tree.tokens[row].tolist())):
                slots[row[: len(known)]] = known
                held.append(self._hold(known[-1]))
        fresh = np.flatnonzero(slots == ROOT)
        for row in leaves:
            known_count = np.count_nonzero(slots[row] != ROOT)
            slot = self._hold(int(slots[row[known_count - 1]]) if known_count else ROOT)
            new = []
            for token in tree.tokens[row[known_count:]].tolist():
                new.append(slot := self._descend(slot, token))
            slots[row[known_count:]] = new
            held.append(slot)
        for slot in held:
            self._let_go(slot)
        return slots, fresh

    def follow(self, prompt: Path, replies: list[Path]) -> list[Cursor]:
        """Returns a cursor at the end of each reply to `prompt`. All of their tokens must be here."""
        shared = np.array(self.find(prompt), dtype=np.int64)
        cursors = []
        for reply in replies:
            cursor = Cursor(shared, array("q"))
            for token in reply:
                cursor.reply.append(self._slots[cursor.slot, token])
            self._hold(cursor.slot)
            cursors.append(cursor)
        return cursors

    def extend(self, cursor: Cursor, token: int) -> int:
        """Moves the cursor on by a token, and returns the slot that the caller must now `store` it in."""
        cursor.reply.append(slot := self._descend(cursor.slot, token))
        return slot

    def retreat(self, cursor: Cursor, tokens: int) -> None:
        """Moves the cursor back. The tokens that it leaves stay until they are the least recently used."""
        left = cursor.slot
        del cursor.reply[len(cursor.reply) - tokens :]
        self._hold(cursor.slot)
        self._let_go(left)

    def release(self, cursor: Cursor) -> None:
        self._let_go(cursor.slot)

    def store(self, name: Hashable, slots: Tensor, values: Tensor) -> Tensor:
        """Writes `values` [tokens, ...] to their slots in the pool `name`, and returns the whole pool."""
        return self.reserve(name, values).index_copy_(0, slots, values)

    def reserve(self, name: Hashable, like: Tensor) -> Tensor:
        """Returns the pool `name`, which stays where it is for as long as the cache lives."""
        if name not in self._pools:
            # Zeros, so that the pages are faulted in now and not in the middle of later requests.
            self._pools[name] = like.new_zeros(self.capacity, *like.shape[1:])
        return self._pools[name]

    def pool(self, name: Hashable) -> Tensor:
        return self._pools[name]

    def clear(self) -> None:
        """Forgets every token. No earlier cursor may be used or released afterwards."""
        self._slots, self._keys, self._holders, self._evictable = {}, {}, {ROOT: 1}, OrderedDict()

    def _descend(self, parent: int, token: int) -> int:
        """Moves one hold from `parent` to its child for `token`, which is added if it is new."""
        if (slot := self._slots.get(key := (parent, token))) is not None:
            self._holders[parent] -= 1
            return self._hold(slot)
        slot = len(self._slots) if len(self._slots) < self.capacity else self._evict()
        self._slots[key], self._keys[slot], self._holders[slot] = slot, key, 1
        return slot  # the new child holds its parent in the caller's place

    def _evict(self) -> int:
        if not self._evictable:
            raise MemoryError(f"Running replies hold all {self.capacity:,} tokens of the cache.")
        slot, _ = self._evictable.popitem(last=False)
        parent, _ = key = self._keys[slot]
        del self._slots[key]
        self._let_go(parent)
        if parent in self._evictable:  # the rest of an old branch goes before any newer one
            self._evictable.move_to_end(parent, last=False)
        return slot

    def _hold(self, slot: int) -> int:
        self._holders[slot] += 1
        self._evictable.pop(slot, None)
        return slot

    def _let_go(self, slot: int) -> None:
        self._holders[slot] -= 1
        if not self._holders[slot]:
            self._evictable[slot] = None
