"""What a recipe gives the one loop: data, trainable parameters and a loss."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from conf.errors import InputError
from conf.recipe_table import recipes
from conf.schema import Settings, StoredSettings
from modeling.backends.base import Backend
from modeling.folder.gate_rows import Labelled
from modeling.folder.source import Source
from quant.layers import blocks
from train.data.staging import Measure, Reader, Rows, RowT
from train.recipes.schedule import Schedule
from train.sharding import Whole


@dataclass(frozen=True)
class Group:
    parameters: list[nn.Parameter]
    schedule: Schedule


@dataclass(frozen=True)
class Span:
    """Holds a stretch of a row as the model reads it, for `seatrial data`."""

    text: str
    loss: int = 0  # the terms of the loss that it holds: tokens, or labels


@dataclass(frozen=True)
class DataSpec(Generic[RowT]):
    """Holds what the driver needs before any worker starts."""

    read: Reader[RowT]
    measure: Measure[RowT]
    schedule: str  # the one that the base allows: prefix or plain
    groups: tuple[str, ...]  # the names of the parameter groups
    sample: Callable[[], dict[str, str]]  # split -> file, for a run without `data.train`
    sample_batch_size: int = 0  # for that run, where its one epoch needs more steps than the usual size gives
    defaults: StoredSettings = field(default_factory=dict)  # for settings that are unset, as this base needs them
    show: Callable[[RowT], list[list[Span]]] = lambda row: [[Span(json.dumps(row["input"], ensure_ascii=False))]]
    labels: Callable[[RowT], list[str]] = lambda row: []


@dataclass(frozen=True)
class Findings:
    """Holds what a recipe says of its final predictions, beside their metrics."""

    figures: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # the first two keys of a point are plotted
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Objective:
    """Names the validation figure by which epochs, and the trials of `seatrial tune`, are ranked."""

    figure: str
    higher_is_better: bool = False

    def cost(self, figures: Mapping[str, float]) -> float:
        if self.figure not in figures:
            raise InputError(f"There is no figure '{self.figure}': set tune.metric to one of {', '.join(figures)}.")
        return -figures[self.figure] if self.higher_is_better else figures[self.figure]


PredictionT = TypeVar("PredictionT")


class Recipe(nn.Module, ABC, Generic[RowT, PredictionT]):
    kind: ClassVar[str]
    objective: ClassVar[Objective] = Objective("loss")
    starts_well: ClassVar = False  # with `train.patience`, the untrained weights are a candidate too
    shards: Whole = Whole()  # the loop replaces it before `begin`, where the weights are sharded
    model: Any  # a module, and a `modeling.kinds.base.Model`
    schedule: str  # as it really computes: prefix or plain
    tokens: int = 0  # computed so far

    @abstractmethod
    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__()

    @staticmethod
    @abstractmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[RowT]:
        """Checks the settings and the base, before any worker starts. Raises InputError."""

    @staticmethod
    def locate_files(settings: Settings) -> Settings:
        """Returns the settings with the recipe's own files named so that a worker in another folder finds them."""
        return settings

    def study(self, rows: Mapping[str, Rows[RowT]], format_version: int) -> None:
        """Shapes the model by the rows of each split, before its parameters are asked for."""

    def begin(self) -> None:
        """Is called once the untrained parameters are in their final places, before any checkpoint is restored."""

    def start(self) -> None:
        """Is called before the first step, and not when a run resumes."""

    def fitted_tensors(self) -> dict[str, Tensor]:
        """Returns what `start` has set beside the trainable parameters. Checkpoints keep it."""
        return {}

    @abstractmethod
    def groups(self) -> dict[str, Group]: ...

    def complete(self, batch: list[RowT]) -> list[RowT]:
        """Adds what only the model in training can supply. Every worker calls it with the whole batch."""
        return batch

    def notes(self, batch: Sequence[RowT]) -> dict[str, float]:
        """Returns figures of a completed batch, for the log."""
        return {}

    @abstractmethod
    def count(self, rows: Sequence[RowT]) -> int:
        """Returns the number of terms in the loss. The loop divides by its sum over the whole global batch."""

    @abstractmethod
    def forward(self, rows: Sequence[RowT]) -> dict[str, Tensor]:
        """Returns the `loss` summed over its terms, and any parts of it to log. A training row has its `position`."""

    @abstractmethod
    def predict(self, rows: Sequence[RowT]) -> list[PredictionT]:
        """Returns what `calibrate` and `metrics` need to know about `rows`."""

    def calibrate(self, predictions: list[PredictionT]) -> tuple[dict[str, float], list[PredictionT]]:
        """Fits whatever is fitted on validation rows after training. Returns it, and the predictions under it."""
        return {}, predictions

    @staticmethod
    @abstractmethod
    def metrics(predictions: list[PredictionT]) -> dict[str, float]: ...

    def findings(self, predictions: list[PredictionT]) -> Findings:
        return Findings()

    @staticmethod
    def score(model: Any, rows: Rows[RowT], settings: Settings) -> dict[str, float]:
        """Returns figures of an exported model, where the recipe has any that need no training state."""
        return {}

    @staticmethod
    def gate_row(row: RowT, settings: Settings) -> Labelled | None:
        """Returns a held-out row as the quality gate will score it, where the served model can be scored on it."""
        return None

    @classmethod
    def to_submit(cls, model: str, settings: Settings) -> tuple[str, Settings]:
        """Returns what `seatrial run` deploys, given the trained folder, and the settings to submit it with."""
        return model, replace(settings, kind=cls.kind)

    def head_drift(self, rows: Sequence[RowT]) -> float | None:
        """Returns the most that an output moves between a BF16 head and the FP32 one."""
        return None

    def layers(self) -> list[nn.Module]:
        """Returns the units of rematerialisation and of sharding."""
        return list(blocks(self.model).values())

    def frozen_layers(self) -> list[nn.Module]:
        """Returns further units of sharding, which no gradient passes through."""
        return []

    @abstractmethod
    def save(self, to: Path) -> None: ...


def recipe_named(name: str) -> type[Recipe]:
    return resolve_name(recipes()[name].recipe)
