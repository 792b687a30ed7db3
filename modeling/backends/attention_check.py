"""Holds an attention kernel against torch's, on random heads of a model's own shape."""

import numpy as np
import torch

from modeling.backends.shortcuts import check_close
from modeling.tree.attention import Attention, Heads, TiledAttention
from modeling.tree.batch import Batch
from modeling.tree.branches import Branches
from modeling.tree.cache import PrefixCache
from modeling.tree.packing import pack

SLOTS, WINDOW, TOLERANCE = 128, 40, 0.02


def probe_batches() -> tuple[Batch, Batch]:
    """Returns a tree of more than one tile whose start is cached, and a decode step on it."""
    trunk, cache = tuple(range(80)), PrefixCache(SLOTS, 1)
    paths = [trunk, (*trunk[:50], *range(9)), (7, 8, 9)]
    cache.claim(pack([(9, 9), trunk[:5]]))
    slots, fresh = cache.claim(tree := pack(paths))
    cursors = [*cache.follow(trunk[:50], [path[50:] for path in paths[:2]]), *cache.follow(paths[2], [()])]
    step = Branches(cursors).grow([1] * len(cursors), [cache.extend(cursor, 1) for cursor in cursors])
    return Batch.of(tree, fresh, slots), step


def check_attention(attention: Attention, heads: Heads, device: torch.device, gradients: bool = False) -> float:
    """Returns the largest relative error, or raises DisagreementError."""
    random, errors = np.random.default_rng(0), []

    def draw(rows: int, count: int) -> torch.Tensor:
        values = random.standard_normal((rows, count, heads.dim))
        return torch.tensor(values, dtype=heads.dtype, device=device, requires_grad=gradients)

    tree, step = probe_batches()
    for batch, window in [(tree, WINDOW)] if gradients else [(tree, WINDOW), (step, None)]:
        inputs = draw(len(batch), heads.queries), draw(SLOTS, heads.keys), draw(SLOTS, heads.keys)
        found = attention(batch)(*inputs, heads.dim**-0.5, window)
        expected = TiledAttention(batch, device)(*inputs, heads.dim**-0.5, window)
        pairs = [(found, expected)]
        if gradients:
            upstream = draw(len(batch), heads.queries)
            pairs += zip(*(torch.autograd.grad(out, inputs, upstream) for out in (found, expected)), strict=True)
        errors += [check_close(*pair, heads.dtype == torch.float32, TOLERANCE) for pair in pairs]
    return max(errors)
