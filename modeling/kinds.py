"""The kinds of model, and how any of them is recognised, loaded and asked."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from conf.errors import InputError
from conf.schema import EngineSettings
from modeling.backends.base import Backend
from modeling.backends.select import default_backend
from modeling.chat.kind import ChatKind
from modeling.chat.reward import RewardKind
from modeling.decision.kind import DecisionKind
from modeling.image.kind import ImageKind
from modeling.kind import Kind, Model
from modeling.source import Source

KINDS: dict[str, Kind] = {"decision": DecisionKind(), "chat": ChatKind(), "image": ImageKind(), "reward": RewardKind()}


def kind_of(source: Source, stated: str | None, default: str | None = None) -> str:
    marked = (name for name, kind in KINDS.items() if any((source.holding(f) / f).exists() for f in kind.markers))
    found = source.manifest.kind if source.manifest else next(marked, None)
    if stated and found and stated != found:
        raise InputError(f"kind={stated} is not valid: {source.folder} holds a model of the kind {found}.")
    if (kind := stated or found or default) not in KINDS:
        problem = f"kind={kind} is not valid" if kind else f"{source.base} does not say what kind of model it is"
        raise InputError(f"{problem}: set kind to one of {', '.join(KINDS)}.")
    return str(kind)


def load_model(source: Source, kind: str, engine: EngineSettings, backend: Backend | None = None) -> Model:
    return KINDS[kind].load(source, engine, backend or default_backend())


def uncached(activations: str = "bf16") -> EngineSettings:
    """For measurements, in which no answer may depend on an earlier one, or on which shortcuts a GPU passed."""
    plain = EngineSettings(fused_gemm=False, tree_kernel=False, cuda_graphs=False)
    return replace(plain, activations=activations, prefix_cache_mb=0, option_cache=0)


def batches(model: Model, bodies: Iterable[dict[str, Any]], tokens: int = 2048) -> Iterator[list[Any]]:
    batch, cost = [], 0
    for encoded in map(model.encode, bodies):
        batch.append(encoded)
        if (cost := cost + encoded.tokens) >= tokens:
            yield batch
            batch, cost = [], 0
    if batch:
        yield batch


def outputs(model: Model, bodies: Iterable[dict[str, Any]]) -> list[Tensor]:
    return [row for batch in batches(model, bodies) for row in model.outputs(batch)]
