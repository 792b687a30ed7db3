"""What the recipes for flow transformers have in common."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace

import torch

from conf.errors import InputError
from conf.schema import Settings
from modeling.folder.source import Source
from modeling.kinds.image import folder
from modeling.kinds.image.model import Encoder, ImageModel
from quant.checkpoint import is_fp4
from train.data.images import PromptRow
from train.data.staging import RowT
from train.recipes.base import Recipe


def sampling_for(settings: Settings, base: Source) -> folder.Sampling:
    given = {key: value for key, value in asdict(settings.image).items() if value is not None}
    return replace(folder.read_sampling(base), **given, full_every=1, full_steps=None)


def encoder_for(settings: Settings, base: Source) -> Encoder:
    """Checks the base and the settings on the way."""
    encode = Encoder(base, sampling_for(settings, base).size)
    if base.adapter or is_fp4(base.network):
        raise InputError(f"model.base={base.folder} is an adapter or in FP4: `seatrial export` it first.")
    if encode.size % encode.multiple:
        raise InputError(f"image.size={encode.size} is not valid for this model: use a multiple of {encode.multiple}.")
    return encode


def generator_for(row: PromptRow, seed: int) -> torch.Generator:
    """Returns a generator that is new for each visit to a training row, fixed for a validation row, and the same on any
    worker.
    """
    return torch.Generator().manual_seed(hash((seed, row.get("position", -1), row["input"]["seed"])) % 2**32)


class ImageRecipe(Recipe[RowT, dict[str, float]]):
    kind = "image"
    schedule = "plain"
    model: ImageModel

    def count(self, rows: Sequence[RowT]) -> int:
        return len(rows)

    @torch.no_grad()
    def predict(self, rows: Sequence[RowT]) -> list[dict[str, float]]:
        return [{name: total.item() / len(rows) for name, total in self.forward(rows).items()}] * len(rows)

    @staticmethod
    def metrics(predictions: list[dict[str, float]]) -> dict[str, float]:
        return {name: statistics.fmean(row[name] for row in predictions) for name in predictions[0]}


def squared_error(found: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Returns the mean within each row, summed over the rows."""
    return (found.float() - wanted.float()).square().flatten(1).mean(1).sum()
