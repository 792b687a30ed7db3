"""What a recipe gives the one loop: data, trainable parameters and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from conf.errors import CheckError
from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.source import Source
from quant.layers import blocks
from train.data.staging import Measure, Reader, Row, Rows
from train.schedule import Schedule


class PausedError(CheckError):
    """Raised on every worker at once, between two updates. The loop leaves a checkpoint and stops."""


@dataclass(frozen=True)
class Group:
    parameters: list[nn.Parameter]
    schedule: Schedule


@dataclass(frozen=True)
class Intake:
    """What the driver needs before any worker starts."""

    read: Reader
    measure: Measure
    schedule: str  # the one that the base allows: prefix or plain
    groups: tuple[str, ...]  # the names of the parameter groups
    sample: Callable[[], dict[str, str]]  # split -> file, for a run without `data.train`
    sample_batch_size: int = 0  # for that run, where its one epoch needs more steps than the usual size gives


class Recipe(nn.Module, ABC):
    kind: ClassVar[str]
    model: Any  # a module, and a `modeling.kind.Model`
    schedule: str  # as it really computes: prefix or plain
    tokens: int = 0  # computed so far

    @abstractmethod
    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__()

    @staticmethod
    @abstractmethod
    def intake(settings: Settings, base: Source) -> Intake: ...

    @abstractmethod
    def groups(self) -> dict[str, Group]: ...

    def complete(self, batch: list[Row]) -> list[Row]:
        """Adds what only the model in training can supply. Every worker calls it with the whole batch."""
        return batch

    def notes(self, batch: Sequence[Row]) -> dict[str, float]:
        """Figures of a completed batch, for the log."""
        return {}

    @abstractmethod
    def count(self, rows: Sequence[Row]) -> int:
        """The number of terms in the loss. The loop divides by its sum over the whole global batch."""

    @abstractmethod
    def forward(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        """The `loss` summed over its terms, and any parts of it to log. A training row has its `position`."""

    @abstractmethod
    def predict(self, rows: Sequence[Row]) -> list[Any]:
        """What `calibrate` and `metrics` need to know about `rows`."""

    def calibrate(self, predictions: list[Any]) -> tuple[dict[str, float], list[Any]]:
        """Fits whatever is fitted on validation rows after training. Returns it, and the predictions under it."""
        return {}, predictions

    @staticmethod
    @abstractmethod
    def metrics(predictions: list[Any]) -> dict[str, float]: ...

    @staticmethod
    def score(model: Any, rows: Rows, settings: Settings) -> dict[str, float]:
        """Figures of an exported model, where the recipe has any that need no training state."""
        return {}

    @classmethod
    def to_submit(cls, model: str, settings: Settings) -> str:
        """What `seatrial run` deploys, given the trained folder. It may add to the submission's `settings`."""
        settings.kind = cls.kind
        return model

    def head_drift(self, rows: Sequence[Row]) -> float | None:
        """The most that an output moves between a BF16 head and the FP32 one."""
        return None

    def layers(self) -> list[nn.Module]:
        """The units of rematerialisation and of sharding."""
        return list(blocks(self.model).values())

    @abstractmethod
    def save(self, to: Path) -> None: ...
