"""What the pipeline, the quantiser and the benchmark need from a kind of model."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from torch import Tensor

from conf.schema import EngineSettings, QuantSettings, Settings
from modeling.backends.base import Backend
from modeling.placement import Footprint
from modeling.source import Source
from quant.nvfp4 import FP4Weight


class Encoded(Protocol):
    @property
    def tokens(self) -> int:
        """What a batch pays for this request."""


class Model(Protocol):
    @property
    def stock(self) -> Any:
        """The library's own module, whose blocks are quantised."""

    @property
    def encode(self) -> Callable[[dict[str, Any]], Encoded]:
        """Checks and tokenises a request. Raises InputError."""

    def run(self, batch: Sequence[Any]) -> list[dict[str, Any]]:
        """The reply to each encoded request."""

    def outputs(self, batch: Sequence[Any]) -> list[Tensor]:
        """The numbers behind the replies. Fidelity and the reload check compare these."""


class Fidelity(ABC):
    """Is the FP4 model still the BF16 model? Each subclass is a dataclass of its figures."""

    @classmethod
    @abstractmethod
    def of(cls, reference: Sequence[Tensor], other: Sequence[Tensor]) -> Self: ...

    @classmethod
    @abstractmethod
    def pooled(cls, parts: Sequence[Any]) -> Self:
        """Returns the figures of all `parts` together."""

    @classmethod
    @abstractmethod
    def margins(cls, parts: Sequence[Any], gate: QuantSettings) -> list[tuple[float, float]]:
        """Returns how far inside each limit the pooled figure is, and that figure's standard error."""

    @property
    @abstractmethod
    def error(self) -> float:
        """The figure by which methods and layers are ranked."""

    @abstractmethod
    def breaches(self, gate: QuantSettings) -> list[str]: ...


def standard_error(values: Sequence[float]) -> float:
    """Returns that of their mean. One value says nothing of the spread, so it counts as its own error."""
    return statistics.stdev(values) / math.sqrt(len(values)) if values[1:] else abs(values[0])


class Kind(ABC):
    markers: tuple[str, ...]  # files that show another tool's folder to be of this kind
    fidelity: type[Fidelity]
    fidelity_samples: int | None = None  # the most that are compared, where each output is large

    @abstractmethod
    def ask_about(self, text: str, index: int) -> dict[str, Any]:
        """A request, for a model that brings no samples of its own."""

    @abstractmethod
    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> Model: ...

    def serve(self, source: Source, settings: Settings, backend: Backend) -> Model:
        """As a replica loads it, under its submission's settings."""
        return self.load(source, settings.engine, backend)

    def footprint(self, source: Source) -> Footprint:
        """Loads no weights. A folder's companions count too."""
        files = {path for folder in (source.folder, source.weights) for path in folder.rglob("*.safetensors")}
        return Footprint(sum(path.stat().st_size for path in files))

    def companions(self, settings: Settings, allowed: Sequence[str] | None) -> Callable[[Path], None]:
        """Opens the other models that a submission names. Returns what stores them in its folder."""
        return lambda folder: None

    @abstractmethod
    def stored(self, source: Source) -> Any:
        """The library's module as it is stored: frozen, on the CPU and without its adapter."""

    @abstractmethod
    def dense(self, source: Source) -> Any:
        """The same with FP4 layers expanded and the adapter merged."""

    @abstractmethod
    def write(self, source: Source, stock: Any, fp4: dict[str, FP4Weight], to: Path) -> None:
        """A self-contained folder: `stock` with `fp4` in place of those layers, and the rest of `source`."""

    @abstractmethod
    def copy(self, source: Source, to: Path) -> None:
        """A self-contained folder with the weights as they are."""

    @abstractmethod
    def calibration(
        self, source: Source, stock: Any, dense: Any, batches: Iterable[list[Any]], backend: Backend
    ) -> Callable[[], object]:
        """A function that passes `batches` through `stock`, whose blocks will be off. `dense` is the loaded model."""
