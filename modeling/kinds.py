"""The kinds of model, and what the pipeline, the quantiser and the benchmark need from each."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from conf.errors import InputError
from conf.schema import EngineSettings
from modeling.decision.model import DecisionModel
from modeling.network import Network, default_device, load_network
from modeling.source import Source


class Encoded(Protocol):
    @property
    def tokens(self) -> int:
        """What a batch pays for this request."""


class Model(Protocol):
    network: Network

    def encode(self, body: dict[str, Any], /) -> Encoded:
        """Checks and tokenises a request. Raises InputError."""

    def run(self, batch: Sequence[Any]) -> list[dict[str, Any]]:
        """The reply to each encoded request."""

    def distributions(self, batch: Sequence[Any]) -> list[Tensor]:
        """The probabilities behind the replies. Fidelity and the reload check compare these."""

    def save_head(self, folder: Path) -> None:
        """Writes all that the kind adds to a transformers folder."""


KINDS: dict[str, Any] = {"decision": DecisionModel}
_MARKERS = {"decision": ("decision.json", "decision_config.json", "readout.safetensors")}


def kind_of(source: Source, stated: str | None, default: str | None = None) -> str:
    marked = (kind for kind, files in _MARKERS.items() if any((source.folder / file).exists() for file in files))
    found = source.manifest.kind if source.manifest else next(marked, None)
    if stated and found and stated != found:
        raise InputError(f"kind={stated} is not valid: {source.folder} holds a {found} model.")
    if (kind := stated or found or default) not in KINDS:
        problem = f"kind={kind} is not valid" if kind else f"{source.base} does not say what kind of model it is"
        raise InputError(f"{problem}: set kind to one of {', '.join(KINDS)}.")
    return str(kind)


def load_model(source: Source, kind: str, engine: EngineSettings, device: torch.device | None = None) -> Model:
    return KINDS[kind](load_network(source, device or default_device(), engine), source, engine)


def uncached(activations: str = "bf16") -> EngineSettings:
    """For measurements, in which no answer may depend on an earlier one."""
    return EngineSettings(activations=activations, prefix_cache_mb=0, option_cache=0)


def batches(model: Model, bodies: Iterable[dict[str, Any]], tokens: int = 2048) -> Iterator[list[Any]]:
    batch, cost = [], 0
    for encoded in map(model.encode, bodies):
        batch.append(encoded)
        if (cost := cost + encoded.tokens) >= tokens:
            yield batch
            batch, cost = [], 0
    if batch:
        yield batch


def distributions(model: Model, bodies: Iterable[dict[str, Any]]) -> list[Tensor]:
    return [row for batch in batches(model, bodies) for row in model.distributions(batch)]
