"""Launches the attention kernels over a batch that is on the device."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from modeling.backends.cuda import attention_kernels as kernels
from modeling.tree.attention import Heads, check_heads

NO_WINDOW = 1 << 30
MOST_PARTS = 32  # of one reply's path in a decode step


def block_size(heads: Heads) -> int:
    """Returns the most queries and keys at once that fit the shared memory of every GPU."""
    return max(16, min(64, (16 << 10) // (next_power_of_2(heads.dim) * heads.dtype.itemsize)))


@functools.cache
def _programs(device: torch.device) -> int:
    """Returns how many programs keep the device busy: two for each multiprocessor, and a few in the interpreter."""
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def _shape(q: Tensor, k: Tensor, block: int) -> tuple[int, ...]:
    return q.shape[1], k.shape[1], q.shape[2], max(16, next_power_of_2(q.shape[2])), block


@dataclass(frozen=True)
class TreeAttend:
    """Attends over a tree. All tensors are int32, and `inputs.py` says what they hold."""

    fresh: Tensor
    slots: Tensor
    ends: Tensor
    positions: Tensor
    starts: Tensor
    blocks: Tensor
    block: int
    spans: Tensor | None  # only for a backward pass
    slot_count: int

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        is_cast = torch.is_autocast_enabled(q.device.type)  # then rotation has made q and k wider than v
        dtype = torch.get_autocast_dtype(q.device.type) if is_cast else q.dtype
        q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
        check_heads(q, k, v, len(self.fresh), self.slot_count)
        if q.requires_grad or k.requires_grad or v.requires_grad:
            return _Differentiable.apply(q, k, v, self, window or NO_WINDOW, scale)
        return self.forward(q, k, v, None, window or NO_WINDOW, scale)

    @property
    def places(self) -> tuple[Tensor, ...]:
        return self.fresh, self.slots, self.ends, self.positions

    def forward(self, q: Tensor, k: Tensor, v: Tensor, log_sums: Tensor | None, window: int, scale: float) -> Tensor:
        out = torch.empty_like(q)
        kernels.tree_kernel[cdiv(len(q), self.block), q.shape[1]](
            q, k, v, out, log_sums, *self.places, self.starts, self.blocks, len(q), window, scale,
            *_shape(q, k, self.block), num_stages=2,
        )  # fmt: skip
        return out


class _Differentiable(torch.autograd.Function):
    """No gradient is summed by atomic operations, so a step gives the same bits each time."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tree: TreeAttend, window: int, scale: float) -> Tensor:
        log_sums = q.new_empty(q.shape[:2], dtype=torch.float32)
        out = tree.forward(q, k, v, log_sums, window, scale)
        ctx.save_for_backward(q, k, v, out, log_sums)
        ctx.others = tree, window, scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, log_sums), (tree, window, scale) = ctx.saved_tensors, ctx.others
        d_out, deltas, shape = d_out.contiguous(), torch.empty_like(log_sums), _shape(q, k, tree.block)
        d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        kernels.query_gradient_kernel[cdiv(len(q), tree.block), q.shape[1]](
            q, k, v, out, d_out, d_q, log_sums, deltas, *tree.places, tree.starts, tree.blocks, len(q), window, scale,
            *shape, num_stages=2,
        )  # fmt: skip
        kernels.key_gradient_kernel[cdiv(len(tree.slots), tree.block), k.shape[1]](
            q, k, v, d_out, d_k, d_v, log_sums, deltas, *tree.places, tree.spans, len(q), len(tree.slots), window,
            scale, *shape, num_warps=8, num_stages=1,
        )  # fmt: skip
        return d_q, d_k, d_v, None, None, None


@dataclass(frozen=True)
class DecodeAttend:
    """Attends for one new token of each reply.

    No shape and no launch depends on the length of a reply, so a graph can hold it.
    """

    table: Tensor  # the slot of each place
    paths: tuple[Tensor, ...]  # for each reply: its token's position, and the three rows of `Batch.runs`
    block: int
    slot_count: int

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        check_heads(q, k, v, len(self.paths[0]), self.slot_count)
        (replies, heads, dim), kv_heads, shape = q.shape, k.shape[1], _shape(q, k, self.block)
        count = min(MOST_PARTS, cdiv(_programs(q.device), replies * kv_heads))
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        parts = q.new_empty(replies * heads * count, dim, dtype=torch.float32)
        log_sums, out = parts.new_empty(len(parts)), torch.empty_like(q)
        kernels.decode_kernel[replies, kv_heads, count](
            q, k, v, parts, log_sums, self.table, *self.paths, window or NO_WINDOW, scale,
            *shape, max(16, next_power_of_2(heads // kv_heads)), num_stages=2,
        )  # fmt: skip
        kernels.join_kernel[(replies * heads,)](parts, log_sums, out, count, dim, shape[3], MOST_PARTS)
        return out
