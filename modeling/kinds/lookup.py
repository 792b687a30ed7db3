"""The kinds of model, and how any of them is recognised, loaded and asked."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pkgutil import resolve_name

from torch import Tensor

from conf.body import Body
from conf.errors import InputError
from conf.kinds import kinds
from conf.schema import EngineSettings
from modeling.backends.base import Backend
from modeling.backends.select import default_backend
from modeling.folder.source import Source
from modeling.kinds.base import Encoded, Kind, Model


@functools.cache
def kind_named(name: str) -> Kind:
    return resolve_name(kinds()[name].model)()


def kind_of(source: Source, stated: str | None, default: str | None = None) -> str:
    found = source.manifest.kind if source.manifest else _marked_kind(source)
    if stated and found and stated != found:
        raise InputError(f"kind={stated} is not valid: {source.folder} holds a model of the kind {found}.")
    if (kind := stated or found or default) not in kinds():
        problem = f"kind={kind} is not valid" if kind else f"{source.base} does not say what kind of model it is"
        raise InputError(f"{problem}: set kind to one of {', '.join(kinds())}.")
    return str(kind)


def _marked_kind(source: Source) -> str | None:
    """Recognises another tool's folder by its files."""
    return next((name for name in kinds() if kind_named(name).is_marked(source)), None)


def load_model(source: Source, kind: str, engine: EngineSettings, backend: Backend | None = None) -> Model:
    return kind_named(kind).load(source, engine, backend or default_backend())


def uncached(activations: str = "bf16") -> EngineSettings:
    """Returns the settings for measurements, in which no answer may depend on an earlier one, or on which shortcuts a
    GPU passed.
    """
    plain = EngineSettings(fused_gemm=False, tree_kernel=False, cuda_graphs=False)
    return replace(plain, activations=activations, prefix_cache_mb=0, option_cache=0)


def batches(model: Model, bodies: Iterable[Body], tokens: int = 2048) -> Iterator[list[Encoded]]:
    return in_batches(map(model.encode, bodies), tokens)


def in_batches(requests: Iterable[Encoded], tokens: int) -> Iterator[list[Encoded]]:
    batch, cost = [], 0
    for encoded in requests:
        batch.append(encoded)
        if (cost := cost + encoded.tokens) >= tokens:
            yield batch
            batch, cost = [], 0
    if batch:
        yield batch


def outputs(model: Model, bodies: Iterable[Body]) -> list[Tensor]:
    return [row for batch in batches(model, bodies) for row in model.outputs(batch)]
