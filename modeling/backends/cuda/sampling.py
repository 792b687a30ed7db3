"""Draws the next token of every reply at once, on the device. Only the results come back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from modeling.backends.sampling import GREEDY_BELOW, NOT_FINITE, Choice, Draw


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Choice]:
    tokens = _tokens(_only_allowed(_penalised(_without_repeats(logits, draws), draws), draws), draws)
    if all(draw.top_logprobs is None for draw in draws):
        return [Choice(token) for token in tokens.tolist()]
    everything = logits.log_softmax(-1)
    own = everything.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    top = everything.topk(min(max(draw.top_logprobs or 0 for draw in draws), logits.shape[1]))
    rows = zip(draws, tokens.tolist(), own.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [
        Choice(token)
        if draw.top_logprobs is None or token == NOT_FINITE
        else Choice(token, logprob, tuple(zip(ids, values, strict=True))[: draw.top_logprobs])
        for draw, token, logprob, ids, values in rows
    ]


def _without_repeats(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    entries = [(row, token, d.sampling.repetition_penalty) for row, d in enumerate(draws) for token in d.repeated()]
    if not entries:
        return logits
    rows, tokens, penalties = (torch.tensor(column, device=logits.device) for column in zip(*entries, strict=True))
    found = logits[rows, tokens]
    return logits.index_put((rows, tokens), torch.where(found < 0, found * penalties, found / penalties))


def _penalised(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    entries = [(row, token, -cost) for row, draw in enumerate(draws) for token, cost in draw.penalties().items()]
    if not entries:
        return logits
    rows, tokens, changes = (torch.tensor(column, device=logits.device) for column in zip(*entries, strict=True))
    return logits.index_put((rows, tokens), changes.float(), accumulate=True)


def _only_allowed(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    if not any(draw.allowed for draw in draws):
        return logits
    barred = np.zeros(logits.shape, dtype=bool)
    for row, draw in zip(barred, draws, strict=True):
        if draw.allowed:
            np.logical_not(np.frombuffer(draw.allowed, np.uint8, len(row)), out=row)
    return logits.masked_fill(torch.from_numpy(barred).to(logits.device, non_blocking=True), -torch.inf)


def _tokens(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    largest, tokens = logits.max(-1)
    if any(draw.sampling.temperature >= GREEDY_BELOW for draw in draws):
        options = [
            (d.sampling.temperature, d.sampling.top_k, d.sampling.top_p, d.sampling.min_p, d.uniform) for d in draws
        ]
        # The copy does not wait for the forward pass, so the launches below are queued while that still runs.
        on_device = torch.tensor(options, dtype=torch.float64).to(logits.device, non_blocking=True)
        temperature, top_k, top_p, min_p, uniform = on_device.T[..., None]
        weights = ((logits - largest[:, None]) / temperature.clamp(min=GREEDY_BELOW).float()).clamp(min=-80).exp()
        if any(draw.sampling.top_k or draw.sampling.top_p < 1 for draw in draws):
            most = min(logits.shape[1], max(draw.sampling.top_k or logits.shape[1] for draw in draws))
            weights = _nucleus(logits, weights, most, top_k, top_p)
        if any(draw.sampling.min_p for draw in draws):
            weights = torch.where(weights >= min_p.float(), weights, 0)
        total = weights.cumsum(-1, dtype=torch.float64)
        drawn = torch.searchsorted(total, (uniform * total[:, -1:]).contiguous(), right=True)[:, 0]
        tokens = torch.where(temperature[:, 0] < GREEDY_BELOW, tokens, drawn)
    return torch.where(largest.isfinite(), tokens, NOT_FINITE)


def _nucleus(logits: Tensor, weights: Tensor, most: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Returns the weights with zeros outside top-k and then top-p. No row keeps more than `most` tokens."""
    order = logits.topk(most).indices
    ranks = torch.arange(most, device=logits.device)
    ranked = torch.where((ranks < top_k) | (top_k == 0), weights.gather(1, order), 0)
    total = ranked.cumsum(-1)
    kept = (total - ranked < top_p * total[:, -1:]) | (ranks == 0) | (top_p >= 1)
    return torch.zeros_like(weights).scatter_(1, order, torch.where(kept, ranked, 0))
