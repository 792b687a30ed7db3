"""Attention over a prefix tree, as an attention function of transformers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from modeling.tree.batch import Batch
from quant.checks import check, require

IMPLEMENTATION = "seatrial_tree"
MIN_TILE, MAX_TILE = 64, 1024


class Attend(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Attends from q [fresh tokens, heads, dim] to k and v [slots, kv heads, dim], and returns the shape of q."""


Attention = Callable[[Batch], Attend]
Store = Callable[[Hashable, Tensor], Tensor]  # takes a name and the fresh values, and returns those of all slots


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int  # and values; each serves an equal group of query heads
    dim: int
    dtype: torch.dtype


def check_heads(q: Tensor, k: Tensor, v: Tensor, queries: int, slots: int) -> None:
    """Refuses what an attention kernel would read out of bounds."""
    (_, heads, dim), (rows, kv_heads, _) = q.shape, k.shape
    require(heads and kv_heads and dim and heads % kv_heads == 0, "key heads must serve equal groups of query heads")
    require(rows >= slots, "the keys must have a row for each slot")
    check("q", q, (queries, heads, dim), q.dtype, q.device)
    for name, x in (("k", k), ("v", v)):
        check(name, x, (rows, kv_heads, dim), q.dtype, q.device)


class TiledAttention:
    """Splits the queries into tiles. In depth-first order a tile sees only itself and the ancestors of
    its first token, so the cost follows the tree and not the square of the batch.
    """

    def __init__(self, batch: Batch, device: torch.device) -> None:
        layout, fresh = batch.layout, batch.fresh
        self._layout, self._device = layout, device
        self._tiles: list[tuple[np.ndarray, np.ndarray]] = []  # queries and keys, as places of the layout
        self._masks: dict[int | None, list[Tensor]] = {}
        start = 0
        while start < len(fresh):
            # A tile copies its ancestors' keys. Deep in a path, a larger tile keeps those copies few.
            size = np.clip(layout.positions[fresh[start]] // 2, MIN_TILE, MAX_TILE)
            queries = fresh[start : start + size]
            self._tiles.append((queries, layout.seen_from(queries[0], queries[-1])))
            start += size
        self._gather = torch.as_tensor(layout.slots[np.concatenate([keys for _, keys in self._tiles])], device=device)
        self._queries, self._keys = ([len(tile[side]) for tile in self._tiles] for side in (0, 1))

    def _mask(self, queries: np.ndarray, keys: np.ndarray, window: int | None, dtype: torch.dtype) -> Tensor:
        visible = (keys <= queries[:, None]) & (queries[:, None] < self._layout.ends[keys])
        if window:
            visible &= self._layout.positions[queries, None] - self._layout.positions[keys] < window
        return torch.where(torch.as_tensor(visible, device=self._device), 0.0, -torch.inf).to(dtype)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = [self._mask(*tile, window, q.dtype) for tile in self._tiles]
        queries = q.transpose(0, 1)[None].split(self._queries, 2)
        keys, values = (x.index_select(0, self._gather).transpose(0, 1)[None].split(self._keys, 2) for x in (k, v))
        tiles = [
            scaled_dot_product_attention(*tile, scale=scale, enable_gqa=True)[0].transpose(0, 1)
            for tile in zip(queries, keys, values, self._masks[window], strict=True)
        ]
        return torch.cat(tiles) if tiles[1:] else tiles[0]


@dataclass(frozen=True)
class TreePass:
    """Holds what the layers need for one forward pass. It reaches them as the keyword argument `tree`."""

    attend: Attend
    store: Store | None = None  # None without a cache
    loop: int = 0  # a looped model has keys and values for each time through its layers

    def attention(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Stores the fresh tokens' keys and values, and attends over all of them."""
        if self.store:
            k, v = self.store((self.loop, id(layer), "k"), k), self.store((self.loop, id(layer), "v"), v)
        return self.attend(q, k, v, scale, window)


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: TreePass,
    scaling: float,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return tree.attention(module, q, k, v, scaling, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
