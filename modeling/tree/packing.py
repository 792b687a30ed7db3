"""Packs token sequences into a prefix tree, so that a shared prefix is computed once."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Path = tuple[int, ...]  # token ids from the root
# Where adapters share a cache, a token is its id plus its adapter's number times this, so that they share no token.
ADAPTER_STRIDE = 1 << 24


def on_adapter(path: Path, adapter: int) -> Path:
    return tuple(token + adapter * ADAPTER_STRIDE for token in path) if adapter else path


@dataclass(frozen=True)
class Tree:
    """Holds tokens in depth-first order: token j is an ancestor of token i, or i itself, if j <= i < ends[j]."""

    tokens: np.ndarray  # [size]
    positions: np.ndarray  # [size], the depth of each token
    ends: np.ndarray  # [size], one past the last descendant
    owners: np.ndarray  # [size], a path that runs through the token
    rows: list[np.ndarray]  # for each path, where its tokens are

    def __len__(self) -> int:
        return len(self.tokens)

    def parents(self) -> np.ndarray:
        """Returns the token that each token follows, or -1."""
        parents = np.full(len(self), -1)
        for row in self.leaves():
            parents[row[1:]] = row[:-1]
        return parents

    def leaves(self) -> list[np.ndarray]:
        """Returns the rows of the paths that no other path continues."""
        return [self.rows[owner] for owner in self.owners[self.ends == np.arange(len(self)) + 1]]


def pack(paths: Sequence[Path], unshared: bool = False) -> Tree:
    """Packs the paths. In sorted order, each shares with the one before it all that it shares with any earlier one.

    Paths that are kept `unshared` share nothing.
    """
    tokens, positions, ends, owners = np.empty((4, sum(map(len, paths))), dtype=np.int64)
    rows = [np.empty(0, dtype=np.int64)] * len(paths)
    previous, size = np.empty(0, dtype=np.int64), 0
    for index in sorted(range(len(paths)), key=paths.__getitem__):
        path = np.array(paths[index], dtype=np.int64)
        overlap = 0 if unshared else min(len(path), len(previous))
        differences = np.flatnonzero(path[:overlap] != tokens[previous[:overlap]])
        shared = differences[0] if len(differences) else overlap
        ends[previous[shared:]] = size
        new = np.arange(size, size + len(path) - shared)
        tokens[new], positions[new], owners[new] = path[shared:], np.arange(shared, len(path)), index
        rows[index] = previous = np.concatenate([previous[:shared], new])
        size += len(new)
    ends[previous] = size
    return Tree(tokens[:size], positions[:size], ends[:size], owners[:size], rows)


def tree_size(paths: Sequence[Path]) -> int:
    """Returns len(pack(paths)), without building the tree."""
    ordered = sorted(paths)
    shared = (len(os.path.commonprefix(pair)) for pair in itertools.pairwise(ordered))  # noqa: RUF071
    return sum(map(len, ordered)) - sum(shared)


def length_groups(lengths: Sequence[int], pass_tokens: int) -> list[tuple[int, int]]:
    """Cuts rising `lengths` into spans. A span ends where padding it to the next length would cost more than a pass."""
    cuts, padding = [0], 0
    for index in range(1, len(lengths)):
        padding += (index - cuts[-1]) * (lengths[index] - lengths[index - 1])
        if padding > pass_tokens:
            cuts.append(index)
            padding = 0
    return list(zip(cuts, [*cuts[1:], len(lengths)], strict=True))
