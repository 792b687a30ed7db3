"""Copies a batch to the device, into buffers that stay where they are from one pass to the next."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from modeling.backends.cuda.attention import DecodeAttend, TreeAttend, block_size
from modeling.tree.attention import Attend, Heads
from modeling.tree.batch import Batch, Layout

TOKEN_ROWS = 7  # the most numbers that describe one token


@dataclass(frozen=True)
class Loaded:
    """Holds a batch on the device. The next one that the same `Inputs` load overwrites it."""

    tokens: Tensor
    positions: Tensor
    targets: Tensor
    attend: TreeAttend | DecodeAttend


class Inputs:
    def __init__(self, heads: Heads, device: torch.device) -> None:
        self._block, self._device = block_size(heads), device
        self._buffers: dict[str, Tensor] = {}
        self._decoding: Layout | None = None  # the one whose slots the buffer "table" holds

    def reserve(self, tokens: int, places: int) -> None:
        """Allocates the buffers, so that none moves for a batch of up to so many tokens and places."""
        query_blocks = cdiv(tokens, self._block)
        sizes = {"tokens": TOKEN_ROWS * _aligned(tokens), "starts": query_blocks + 1}
        sizes |= dict.fromkeys(("table", "slots", "ends", "positions"), places)
        for name, size in (sizes | {"blocks": query_blocks * cdiv(places, self._block)}).items():
            self._put(name, np.zeros(size))

    def load(self, batch: Batch, gradients: bool = False) -> Loaded:
        rows = [batch.tokens, batch.positions, batch.targets, batch.fresh, *(() if batch.runs is None else batch.runs)]
        stacked = np.zeros((len(rows), _aligned(len(batch))), np.int32)  # in one copy
        stacked[:, : len(batch)] = rows
        tokens, positions, targets, fresh, *runs = self._put("tokens", stacked)[:, : len(batch)]
        if not runs:
            return Loaded(tokens, positions, targets, self._tree(batch, fresh, gradients))
        if self._decoding is batch.layout:  # it has only grown by these tokens
            self._buffers["table"].index_put_((fresh,), targets)
        else:
            self._put("table", batch.layout.slots)
            self._decoding = batch.layout
        attend = DecodeAttend(self._buffers["table"], (positions, *runs), self._block, batch.slot_count)
        return Loaded(tokens, positions, targets, attend)

    def _tree(self, batch: Batch, fresh: Tensor, gradients: bool) -> TreeAttend:
        """Lists for each block of queries the blocks of keys that hold an ancestor of one of them."""
        layout, block = batch.layout, self._block
        key_starts = np.arange(0, len(layout), block)
        key_ends = np.maximum.reduceat(layout.ends, key_starts)  # one past the last descendant of each block
        first_queries = np.arange(0, len(batch), block)
        first, last = batch.fresh[first_queries], np.maximum.reduceat(batch.fresh, first_queries)
        seen = (key_starts <= last[:, None]) & (key_ends > first[:, None])
        arrays = {"slots": layout.slots, "ends": layout.ends, "positions": layout.positions}
        arrays |= {"starts": np.append(0, seen.sum(1).cumsum()), "blocks": seen.nonzero()[1]}
        slots, ends, positions, starts, blocks = (self._put(name, array) for name, array in arrays.items())
        spans = self._put("spans", batch.fresh.searchsorted(np.stack([key_starts, key_ends], 1))) if gradients else None
        return TreeAttend(fresh, slots, ends, positions, starts, blocks, block, spans, batch.slot_count)

    def _put(self, name: str, array: np.ndarray) -> Tensor:
        if name not in self._buffers or len(self._buffers[name]) < array.size:
            with torch.inference_mode(False):  # a later pass may be outside it
                self._buffers[name] = torch.empty(array.size, dtype=torch.int32, device=self._device)
        source = torch.from_numpy(np.ascontiguousarray(array, np.int32))
        # The driver has taken its own copy of pageable memory by the time that this returns.
        return self._buffers[name][: array.size].view(array.shape).copy_(source, non_blocking=True)


def _aligned(count: int) -> int:
    """Rounds up to a multiple of four.

    Triton compiles a kernel again for each pointer that is not a multiple of 16 bytes.
    """
    return 4 * cdiv(count, 4)


@dataclass(frozen=True)
class KernelAttention:
    """Supplies attention to a model's own layers.

    Each batch has buffers of its own, which a backward pass may still need.
    """

    heads: Heads
    device: torch.device
    gradients: bool = False

    def __call__(self, batch: Batch) -> Attend:
        return Inputs(self.heads, self.device).load(batch, self.gradients).attend
