"""Holds a model against its own library, and decides between our shortcuts, the plain path and a refusal."""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from conf.errors import CheckError, InputError, shortage
from conf.schema import Settings
from modeling.backends.select import default_backend
from modeling.backends.shortcuts import ROUNDED
from modeling.folder.source import PLAIN_PATH, Source, stored_source
from modeling.kinds.base import Distance, Kind

log = logging.getLogger("seatrial")

CLOSE = 0.03  # up to this relative error, the plain path is not even tried
CLEARLY_BETTER = 3  # so many times smaller must its error be, where both lie within rounding
CACHE_MB = 256

Built = TypeVar("Built")


@dataclass(frozen=True)
class Proof:
    error: float  # relative to the model's own library, beyond what rounding to BF16 costs there
    plain_because: str | None = None  # what our shortcuts did, where the plain path has taken their place


def proved(source: Source, build: Callable[[Source], Built], distance: Callable[[Built], float]) -> tuple[Built, Proof]:
    """Returns what `build` makes of the source with shortcuts, or else without. Only one copy is held at a time."""

    def attempt(plain: bool) -> tuple[Built | None, float, str]:
        try:
            error = distance(built := build(replace(source, forced_plain=plain)))
        except Exception as failure:  # a model's own code may raise anything on inputs that it did not expect
            if isinstance(failure, InputError | CheckError) or shortage(failure):
                raise
            log.debug("A proof failed.", exc_info=True)
            return None, math.inf, f"fails with {type(failure).__name__}: {' '.join(str(failure).split())[:200]}"
        return built, error, f"differs from its own library by {error:.2g}"

    built, error, cause = attempt(plain=False)
    if built is not None and error <= CLOSE:
        return built, Proof(error, "an earlier proof chose it" if source.is_plain else None)
    del built
    gc.collect()
    plain, plain_error, plain_cause = attempt(plain=True)
    if error <= min(ROUNDED, CLEARLY_BETTER * plain_error):  # it is the rounding of the weights, which both have
        del plain
        gc.collect()
        return build(source), Proof(error)
    if plain is None or not plain_error <= ROUNDED:
        raise CheckError(f"The model is refused: even without Seatrial's shortcuts it {plain_cause.rstrip('.')}.")
    log.warning(f"The model takes the slower plain path, since with Seatrial's shortcuts it {cause.rstrip('.')}.")
    return plain, Proof(plain_error, f"with Seatrial's shortcuts it {cause}")


def prove_folder(kind: Kind, folder: Path, distance: Distance | None, settings: Settings) -> Proof | None:
    """Loads a folder that is being written as a replica will, and records in it if it needs the plain path."""
    if distance is None:
        return None
    (folder / PLAIN_PATH).unlink(missing_ok=True)
    prefix_cache_mb = CACHE_MB if settings.engine.prefix_cache_mb != 0 else 0
    small = {"chat.reward": None, "chat.cache_mb": CACHE_MB, "engine.prefix_cache_mb": prefix_cache_mb}
    served = settings.with_values(small)
    _, proof = proved(
        stored_source(folder),
        lambda source: kind.serve(source, served, default_backend()),
        lambda model: distance(model, True),
    )
    record(proof, folder)
    return proof


def record(proof: Proof | None, folder: Path) -> None:
    if proof and proof.plain_because:
        (folder / PLAIN_PATH).write_text(f"This model takes the plain path: {proof.plain_because}.\n", encoding="utf-8")
