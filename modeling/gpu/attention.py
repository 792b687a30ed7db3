"""Tree attention in one launch for each layer. Inference only."""

import numpy as np
import torch
import triton
from torch import Tensor

from modeling.gpu.kernels import tree_attention_kernel
from modeling.tree import Tree

BLOCK = 64
NO_WINDOW = 1 << 30


def describe(tree: Tree, fresh: np.ndarray, slots: np.ndarray) -> list[np.ndarray]:
    """The kernel's view of a tree."""
    block_ends = np.maximum.reduceat(tree.ends, np.arange(0, len(tree), BLOCK))
    return [array.astype(np.int32) for array in (fresh, slots, tree.ends, tree.positions, block_ends)]


class KernelAttention:
    def __init__(self, tree: Tree, fresh: np.ndarray, slots: np.ndarray, device: torch.device) -> None:
        self.layout = [torch.as_tensor(array, device=device) for array in describe(tree, fresh, slots)]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = torch.empty_like(q)
        queries, heads, dim = q.shape
        shape = heads, k.shape[1], dim, max(16, triton.next_power_of_2(dim)), BLOCK
        tree_attention_kernel[triton.cdiv(queries, BLOCK), heads](
            q, k, v, out, *self.layout, queries, window or NO_WINDOW, scale, *shape
        )
        return out
