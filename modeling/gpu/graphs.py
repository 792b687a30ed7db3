"""CUDA graphs over token buckets: one launch for a whole forward pass."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from modeling.attention import TreePass
from modeling.gpu.attention import KernelAttention, describe
from modeling.tree import Tree

# Above the last, a pass takes so long that launches no longer count.
BUCKETS = (16, 32, 48, *range(64, 512, 32), *range(512, 2049, 128))

Decode = Callable[[Tensor, Tensor, TreePass], Tensor]


def padded(tree: Tree, size: int) -> Tree:
    """`tree`, and after it single tokens that see nothing else and that nothing else sees."""
    extra = np.arange(len(tree), size)
    tokens, positions, owners = (np.pad(x, (0, len(extra))) for x in (tree.tokens, tree.positions, tree.owners))
    return Tree(tokens, positions, np.concatenate([tree.ends, extra + 1]), owners, tree.rows)


class Bucket:
    """Inputs at fixed addresses, which any tree of one size can be copied into."""

    def __init__(self, tree: Tree, decode: Decode, device: torch.device) -> None:
        everything = np.arange(len(tree))
        self._attend = KernelAttention(tree, everything, everything, device)
        self._inputs = [torch.tensor(array, device=device) for array in (tree.tokens, tree.positions)]
        self._decode = decode

    def load(self, tree: Tree) -> None:
        everything = np.arange(len(tree))
        arrays = tree.tokens, tree.positions, *describe(tree, everything, everything)
        for target, array in zip(self._inputs + self._attend.layout, arrays, strict=True):
            target.copy_(torch.from_numpy(array))

    def compute(self) -> Tensor:
        tokens, positions = self._inputs
        return self._decode(tokens, positions, TreePass(self._attend))


class Graphs:
    def __init__(self, decode: Decode, device: torch.device) -> None:
        self._decode, self._device = decode, device
        self._captured: dict[int, tuple[Bucket, torch.cuda.CUDAGraph, Tensor]] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def fits(self, tree: Tree) -> bool:
        return len(tree) <= BUCKETS[-1]

    def run(self, tree: Tree) -> Tensor:
        size = next(size for size in BUCKETS if size >= len(tree))
        if size not in self._captured:
            bucket, graph = Bucket(padded(tree, size), self._decode, self._device), torch.cuda.CUDAGraph()
            bucket.compute()  # compiles the kernels, which a capture may not do
            with torch.cuda.graph(graph, pool=self._memory):
                self._captured[size] = bucket, graph, bucket.compute()
        bucket, graph, states = self._captured[size]
        bucket.load(padded(tree, size))
        graph.replay()
        return states[: len(tree)].clone()  # the next replay of any bucket may overwrite it
