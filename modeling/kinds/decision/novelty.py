"""Tells how unlike its training texts a text is, by the distance to its nearest neighbours among them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

FILE = "novelty.safetensors"
DIMENSIONS = 128
NEIGHBOURS, SURROUNDINGS = 3, 10  # of a new text, and of a training text
FAMILIAR_SHARE = 0.97  # of the held-out texts lie within the limit


class Impressions(NamedTuple):
    """Holds what a model makes of some texts."""

    vectors: Tensor  # [texts, hidden]
    doubts: Tensor  # [texts], one less the top probability of a trained question; zero where none is asked

    @classmethod
    def joined(cls, parts: Iterable["Impressions"]) -> "Impressions":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Novelty:
    centre: Tensor  # [hidden]
    projection: Tensor  # [hidden, dimensions], onto the principal components
    known: Tensor  # [texts, dimensions], of unit length
    spreads: Tensor  # [texts], how far each is from the others around it
    limit: Tensor  # the figure that counts as 1

    @classmethod
    def fit(cls, trained: Tensor, held_out: Impressions) -> "Novelty":
        centred = trained - (centre := trained.mean(0))
        projection = torch.linalg.svd(centred, full_matrices=False).Vh[:DIMENSIONS].T
        known = functional.normalize(centred @ projection)
        spreads = (1 - (known @ known.T).topk(SURROUNDINGS + 1).values[:, 1:].mean(-1)).clamp(min=0)
        spreads = spreads.clamp(min=float(spreads.mean()) / 10 + 1e-6)  # a text may be there many times
        return cls(centre, projection, known, spreads, torch.ones(())).limited_by(held_out)

    def limited_by(self, held_out: Impressions) -> "Novelty":
        figures = self(held_out) * self.limit
        return replace(self, limit=figures.quantile(FAMILIAR_SHARE, interpolation="higher").clamp(min=1e-4))

    def __call__(self, texts: Impressions) -> Tensor:
        """Returns a figure for each text that is above 1 for an unfamiliar one.

        A distance counts for more where the training texts lie close together, and up to twice where the model doubts.
        """
        points = functional.normalize((texts.vectors - self.centre) @ self.projection)
        similarities, nearest = (points @ self.known.T).topk(SURROUNDINGS)
        distances = (1 - similarities[:, :NEIGHBOURS].mean(-1)).clamp(min=0)
        return distances / self.spreads[nearest].mean(-1).sqrt() * (1 + texts.doubts) / self.limit

    @classmethod
    def load(cls, folder: Path) -> "Novelty | None":
        return cls(**load_file(folder / FILE)) if (folder / FILE).exists() else None

    def save(self, folder: Path) -> None:
        save_file({name: tensor.contiguous() for name, tensor in vars(self).items()}, folder / FILE)
