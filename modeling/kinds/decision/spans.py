"""Stretches of a path, and the vectors that stand for them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modeling.tree.packing import Path


@dataclass(frozen=True)
class Branch:
    """Holds a path, and the span of it whose states are pooled."""

    path: Path
    start: int
    stop: int


def pool(states: Tensor, spans: list[np.ndarray]) -> Tensor:
    """Returns the mean of each span's states, each first brought to unit variance."""
    return means(functional.layer_norm(states, states.shape[-1:]), spans)


def means(rows: Tensor, spans: list[np.ndarray]) -> Tensor:
    tokens = torch.as_tensor(np.concatenate(spans), device=rows.device)
    starts = torch.as_tensor(np.cumsum([0] + [len(span) for span in spans[:-1]]), device=rows.device)
    return functional.embedding_bag(tokens, rows, starts)
