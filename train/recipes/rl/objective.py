"""The RLTT objective (arXiv 2602.10520). For a model that runs its layers once, it is on-policy GRPO."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from conf.schema import RlSettings


def advantages(rewards: Sequence[float]) -> list[float]:
    """Returns each reward's advantage within its group. Equal rewards give zeros."""
    values = np.array(rewards, dtype=np.float64)
    if values.min() == values.max():
        return [0.0] * len(rewards)
    return ((values - values.mean()) / (values.std() + 1e-6)).tolist()


@torch.no_grad()
def loop_weights(settings: RlSettings, decoder: PreTrainedModel, states: Tensor) -> Tensor:
    """Returns weights [loops] or [tokens, loops], summing to one, for `states` [tokens, loops, hidden]."""
    loops = states.shape[1]
    if settings.loop_weights == "exit" and loops > 1:
        return decoder.exit_distribution(states)
    power = settings.alpha if settings.loop_weights == "progressive" else 0
    return (power * torch.arange(1, loops + 1, device=states.device).log()).softmax(0)


def objective(
    log_probabilities: Tensor, weights: Tensor, advantage: Tensor, initial: Tensor | None, beta: float
) -> dict[str, Tensor]:
    """Returns the loss summed over tokens.

    `log_probabilities` are [tokens, loops]; `initial` are the first policy's last loop's.
    """
    loss = -(advantage * (weights * log_probabilities).sum(1)).sum()
    if initial is None:
        return {"loss": loss}
    gap = initial - log_probabilities[:, -1]
    kl = (gap.expm1() - gap).sum()
    return {"loss": loss + beta * kl, "kl": kl.detach()}
