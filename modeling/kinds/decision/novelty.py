"""Tells how unlike its training texts a text is, by the distance to its nearest neighbours among them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

FILE = "novelty.safetensors"
DIMENSIONS = 128
NEIGHBOURS = 3
FAMILIAR_SHARE = 0.97  # of the held-out texts lie within the limit


@dataclass(frozen=True)
class Novelty:
    centre: Tensor  # [hidden]
    projection: Tensor  # [hidden, dimensions]
    known: Tensor  # [texts, dimensions], of unit length
    limit: Tensor  # the distance that counts as 1

    @classmethod
    def fit(cls, trained: Tensor, held_out: Tensor) -> "Novelty":
        """Takes vectors [texts, hidden], and keeps their principal components."""
        centred = trained - (centre := trained.mean(0))
        projection = torch.linalg.svd(centred, full_matrices=False).Vh[:DIMENSIONS].T
        return cls(centre, projection, functional.normalize(centred @ projection), torch.ones(())).limited_by(held_out)

    def limited_by(self, held_out: Tensor) -> "Novelty":
        distances = self(held_out) * self.limit
        return replace(self, limit=distances.quantile(FAMILIAR_SHARE, interpolation="higher").clamp(min=1e-4))

    def __call__(self, vectors: Tensor) -> Tensor:
        """Returns a figure for each text that is above 1 for an unfamiliar one."""
        similarities = functional.normalize((vectors - self.centre) @ self.projection) @ self.known.T
        return (1 - similarities.topk(min(NEIGHBOURS, len(self.known))).values.mean(-1)).clamp(min=0) / self.limit

    @classmethod
    def load(cls, folder: Path) -> "Novelty | None":
        return cls(**load_file(folder / FILE)) if (folder / FILE).exists() else None

    def save(self, folder: Path) -> None:
        save_file({name: tensor.contiguous() for name, tensor in vars(self).items()}, folder / FILE)
