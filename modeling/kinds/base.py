"""What the pipeline, the quantiser and the benchmark need from a kind of model."""

import functools
import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from torch import Tensor
from transformers import PreTrainedModel

from conf.body import Body
from conf.schema import EngineSettings, QuantSettings, Settings
from modeling.backends.base import Backend
from modeling.backends.placement import Footprint
from modeling.folder.source import Source
from modeling.kinds.request import Piece
from quant.calibration import Hessians, block_by_block
from quant.nvfp4 import FP4Weight


class Encoded(Protocol):
    @property
    def tokens(self) -> int:
        """Returns what a batch pays for this request."""


class Model(Protocol):
    """Describes a loaded model. A batch holds what its own `encode` returned."""

    @property
    def hf_model(self) -> PreTrainedModel:
        """Returns the library's own module, whose blocks are quantised."""

    @property
    def encode(self) -> Callable[[Body], Encoded]:
        """Checks and tokenises a request. Raises InputError."""

    def run(self, batch: Sequence[Any]) -> Sequence[Piece]:
        """Returns the reply to each encoded request."""

    def outputs(self, batch: Sequence[Any]) -> list[Tensor]:
        """Returns the numbers behind the replies. Fidelity and the reload check compare these."""


class SharedWeights(Protocol):
    def adapt(self, source: Source, settings: Settings) -> Model:
        """Returns a model on the one copy of the base. The first source brings the weights."""

    def forget(self, model: Any) -> None:
        """Frees what the base holds for one of its models."""


@dataclass(frozen=True)
class Fidelity(ABC):
    """Measures whether the FP4 model is still the BF16 model. Each subclass is a dataclass of its figures."""

    @classmethod
    @abstractmethod
    def of(cls, reference: Sequence[Tensor], other: Sequence[Tensor]) -> Self: ...

    @classmethod
    @abstractmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Returns the figures of all `parts` together."""

    @classmethod
    @abstractmethod
    def margins(cls, parts: Sequence[Self], gate: QuantSettings) -> list[tuple[float, float]]:
        """Returns how far inside each limit the pooled figure is, and that figure's standard error."""

    @property
    @abstractmethod
    def error(self) -> float:
        """Returns the figure by which methods and layers are ranked."""

    @abstractmethod
    def breaches(self, gate: QuantSettings) -> list[str]: ...


def standard_error(values: Sequence[float]) -> float:
    """Returns that of their mean. One value says nothing of the spread, so it counts as its own error."""
    return statistics.stdev(values) / math.sqrt(len(values)) if values[1:] else abs(values[0])


@dataclass(frozen=True)
class Measure:
    """Scores a model on one labelled row, from 0 to 1. Higher is better. It has one of these two functions."""

    of_reply: Callable[[Any, Any], float] | None = None  # takes the reply to the row's request, and the label
    of_model: Callable[[Any, Any, Any], float] | None = None  # takes the loaded model, the request and the label


# How far a loaded model's outputs are from its library's, as a relative error. The flag says whether it will be served.
Distance = Callable[[Any, bool], float]

ModelT = TypeVar("ModelT", bound=Model)
EncodedT = TypeVar("EncodedT", bound=Encoded)


class Kind(ABC, Generic[ModelT, EncodedT]):
    markers: tuple[str, ...]  # files that show another tool's folder to be of this kind
    engines: tuple[str, ...] = ("seatrial",)  # the values of `engine.name` that can serve it
    fidelity: type[Fidelity]
    fidelity_samples: int | None = None  # the most that are compared, where each output is large
    measures: ClassVar[Mapping[str, Measure]] = {}  # of the quality gate, by the name that a gate row gives

    def is_marked(self, source: Source) -> bool:
        return any((source.folder_with(file) / file).exists() for file in self.markers)

    def subject(self, body: Body) -> object:
        """Returns what a row is about. Rows with one subject are held out together, whatever else they hold."""
        return body

    @abstractmethod
    def request_about(self, text: str, index: int) -> Body:
        """Returns a request about `text`, for a model that brings no samples of its own."""

    def as_plain_text(self, source: Source, dense: ModelT, texts: Sequence[str]) -> Iterable[EncodedT]:
        """Returns the texts with no prompt around them, if the model should be calibrated on those as well."""
        return ()

    @abstractmethod
    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> ModelT: ...

    def serve(self, source: Source, settings: Settings, backend: Backend) -> ModelT:
        """Loads the model as a replica does, under its submission's settings."""
        return self.load(source, settings.engine, backend)

    def distance(self, source: Source, settings: Settings) -> Distance | None:
        """Asks the model's own library about a few inputs. A kind that only calls that library needs no proof."""
        return None

    def footprint(self, source: Source) -> Footprint:
        """Loads no weights. A folder's companions count too."""
        files = {path for folder in (source.folder, source.weights) for path in folder.rglob("*.safetensors")}
        return Footprint(sum(path.stat().st_size for path in files))

    def companions(self, settings: Settings, open_model: Callable[[str], Source]) -> Callable[[Path], None]:
        """Opens the other models that a submission names. Returns what stores them in its folder."""
        return lambda folder: None

    def shares_base(self, source: Source, settings: Settings) -> bool:
        """Returns whether the submission shares replicas with others on its base. Raises InputError if it cannot."""
        return False

    def shared_base(self, engine: EngineSettings, backend: Backend) -> SharedWeights:
        """Returns an empty holder of one base. Only a kind whose `shares_base` can be true needs it."""
        raise NotImplementedError

    @abstractmethod
    def stored(self, source: Source) -> PreTrainedModel:
        """Returns the library's module as it is stored: frozen, on the CPU and without its adapter."""

    def quantizable(self, source: Source) -> tuple[PreTrainedModel, dict[str, str]]:
        """Returns the stored module as the quantiser sees it, and why any of its layers cannot be stored in FP4."""
        return self.stored(source), {}

    @abstractmethod
    def dense(self, source: Source) -> PreTrainedModel:
        """Returns the library's module with its FP4 layers expanded and its adapter merged."""

    @abstractmethod
    def write(self, source: Source, hf_model: PreTrainedModel, fp4: dict[str, FP4Weight], to: Path) -> None:
        """Writes a self-contained folder: `hf_model` with `fp4` in place of those layers, and the rest of `source`."""

    def refit(self, load: Callable[[], Any], held_out: Sequence[Body], folder: Path) -> None:
        """Fits anew, in the folder of a model that was just quantised, what rounding has put out of true."""

    @abstractmethod
    def copy(self, source: Source, to: Path) -> None:
        """Writes a self-contained folder with the weights as they are."""

    @abstractmethod
    def calibration(
        self,
        source: Source,
        hf_model: PreTrainedModel,
        dense: ModelT,
        batches: Iterable[Sequence[EncodedT]],
        backend: Backend,
    ) -> Callable[[], object]:
        """Returns a function that passes `batches` through `hf_model`, whose blocks will be off.

        `dense` is the loaded model.
        """

    def hessians(
        self,
        source: Source,
        hf_model: PreTrainedModel,
        dense: ModelT,
        batches: Sequence[Sequence[EncodedT]],
        backend: Backend,
    ) -> Hessians:
        """Returns what gathers the layers' inputs. By default each block runs by itself, through `calibration`."""
        run = self.calibration(source, hf_model, dense, batches, backend)
        return functools.partial(block_by_block, hf_model, run, backend)
