"""From logits to the next token.

The filters keep what transformers' warpers of the same names keep. Those sort the whole vocabulary for each token.
"""

from collections import Counter

import numpy as np

from modeling.chat.request import Sampling


def choose(logits: np.ndarray, sampling: Sampling, counts: Counter[int], draw: float) -> int:
    """`counts` are of the reply's tokens so far, and `draw` is uniform in [0, 1)."""
    if counts and (sampling.presence_penalty or sampling.frequency_penalty):
        logits = logits.copy()
        logits[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * np.array([*counts.values()])
    if not np.isfinite(logits[best := int(logits.argmax())]):
        raise FloatingPointError("The model's logits are not finite.")
    if sampling.temperature < 1e-5:
        return best
    tokens, weights = candidates(logits, sampling)
    total = weights.cumsum(dtype=np.float64)
    return int(tokens[total.searchsorted(draw * total[-1], "right")])


def candidates(logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that may come next, and their weights. The likeliest has the weight 1."""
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
