"""From one row of logits to the next token, without sorting the whole vocabulary."""

import numpy as np

from modeling.backends.sampling import GREEDY_BELOW, NOT_FINITE, Choice, Draw, Sampling


def choose(logits: np.ndarray, draw: Draw) -> Choice:
    token = _token(logits, draw)
    if draw.top_logprobs is None or token == NOT_FINITE:
        return Choice(token)
    total = float(logits.max() + np.log(np.exp(np.maximum(logits - logits.max(), -80)).sum()))
    top_logprobs: list[int] = []
    if draw.top_logprobs:
        top = np.argpartition(-logits, min(draw.top_logprobs, len(logits) - 1))[: draw.top_logprobs]
        top_logprobs = top[np.argsort(-logits[top])].tolist()
    return Choice(token, float(logits[token]) - total, tuple((id, float(logits[id]) - total) for id in top_logprobs))


def _token(logits: np.ndarray, draw: Draw) -> int:
    if repeated := draw.repeated():
        logits, penalty = logits.copy(), draw.sampling.repetition_penalty
        logits[repeated] *= np.where(logits[repeated] < 0, penalty, 1 / penalty)
    if penalties := draw.penalties():
        logits = logits.copy()
        logits[list(penalties)] -= np.array(list(penalties.values()))
    if draw.allowed:
        logits = np.where(np.frombuffer(draw.allowed, np.uint8, len(logits)), logits, np.float32(-np.inf))
    if not np.isfinite(logits[best := int(logits.argmax())]):
        return NOT_FINITE
    if draw.sampling.temperature < GREEDY_BELOW:
        return best
    tokens, weights = candidates(logits, draw.sampling)
    total = weights.cumsum(dtype=np.float64)
    return int(tokens[total.searchsorted(draw.uniform * total[-1], "right")])


def candidates(logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens that may come next, and their weights. The likeliest has the weight 1."""
    tokens = np.arange(len(logits))
    if 0 < sampling.top_k < len(logits):
        tokens = np.sort(logits.argpartition(-sampling.top_k)[-sampling.top_k :])
        logits = logits[tokens]
    weights = np.exp(np.maximum((logits - logits.max()) / np.float32(sampling.temperature), -80))
    if sampling.top_p < 1:
        total = weights.sum()
        # All that weigh less than this lie, together, outside the nucleus.
        possible = np.flatnonzero(weights >= min(1, (1 - sampling.top_p) * total / len(weights)))
        ranked = possible[np.argsort(-weights[possible])]
        kept = np.sort(ranked[: 1 + weights[ranked].cumsum().searchsorted(sampling.top_p * total)])
        tokens, weights = tokens[kept], weights[kept]
    if sampling.min_p:
        tokens, weights = tokens[weights >= sampling.min_p], weights[weights >= sampling.min_p]
    return tokens, weights
