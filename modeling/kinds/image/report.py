"""Time against error from the many-step teacher, for the predictor and for each cheaper thing one could do."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from modeling.kinds.image.model import ImageModel
from modeling.kinds.image.request import ImageRequest
from modeling.kinds.image.skipping import Shortcut, taylor

FIRST_SEED = 10**9  # training counts its seeds from 0
BATCHES, BATCH_TOKENS = 5, 1024
FEWER, TEACHER, PREDICTOR = "fewer steps", "teacher", "predictor"
FREE = {  # the shortcuts that need no training
    "reuse": taylor(0),
    "taylor": taylor(1),
    "taylor 2": taylor(2),
    "residual reuse": taylor(0, residual=True),
    "residual taylor": taylor(1, residual=True),
    "residual taylor 2": taylor(2, residual=True),
}
RIVALS, MORE_FULL_STEPS = 2, 3  # so many free shortcuts may spend the time that they save on more full steps


@dataclass(frozen=True)
class Method:
    name: str
    steps: int
    shortcut: Shortcut | None = None
    full_steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class MethodFigures:
    method: str
    steps: int
    ms: float  # for one picture
    mse: float  # from the teacher's picture
    full_steps: tuple[int, ...] = ()  # where others are skipped


@dataclass(frozen=True)
class MethodsReport:
    methods: list[MethodFigures]  # the teacher comes first
    pictures: int
    batch: int
    metrics: dict[str, float]  # of the predictor, if there is one


def compare_methods(model: ImageModel, prompts: list[str]) -> tuple[MethodsReport, dict[str, Tensor]]:
    """Returns the figures, and the first batch of pictures by the methods that are worth a look."""
    most, size = model.sampling.steps, max(1, BATCH_TOKENS // model.encode.patches)
    requests = (model.encode({"prompt": p, "seed": s}) for s, p in enumerate(itertools.cycle(prompts), FIRST_SEED))
    step_counts = {max(1, round(most * sixteenths / 16)) for sixteenths in (2, 4, 5, 6, 7, 8, 12)}
    methods = [teacher := Method(TEACHER, most), *(Method(FEWER, steps) for steps in sorted(step_counts))]
    if model.predictor:
        methods += dict.fromkeys(_skipping_methods(model, list(itertools.islice(requests, -(-size // 4)))))

    seconds: dict[Method, list[float]] = {method: [] for method in methods}
    pictures: dict[Method, list[Tensor]] = {method: [] for method in methods}
    for _ in range(BATCHES):
        batch = list(itertools.islice(requests, size))
        for method in methods:  # in turns, so that a noisy moment hits them all
            started = time.perf_counter()
            pictures[method].append(model.draw(batch, method.steps, method.shortcut, method.full_steps))
            seconds[method].append(time.perf_counter() - started)

    rows: dict[Method, MethodFigures] = {}
    for method in methods:
        errors = [(a - b).square().mean().item() for a, b in zip(pictures[method], pictures[teacher], strict=True)]
        ms = 1000 * statistics.median(seconds[method]) / size
        rows[method] = MethodFigures(method.name, method.steps, ms, statistics.fmean(errors), method.full_steps)
    metrics, shown = {}, [teacher]
    if ours := next((method for method in methods if method.name == PREDICTOR), None):
        metrics = _predictor_metrics(rows[ours], list(rows.values()))
        as_fast = min((m for m in methods if m.name == FEWER), key=lambda m: abs(rows[m].ms - rows[ours].ms))
        alike = [m for m in methods if m.name in FREE and m.full_steps == ours.full_steps]
        shown += [ours, as_fast, alike[0], min(alike[1:], key=lambda method: rows[method].mse)]
    report = MethodsReport(list(rows.values()), BATCHES * size, size, metrics)
    return report, {f"{method.name} ({method.steps})": pictures[method][0] for method in shown}


def _skipping_methods(model: ImageModel, batch: Sequence[ImageRequest]) -> Iterator[Method]:
    """Gives each free shortcut the predictor's full steps. The best on `batch` also get those that suit them there."""
    most, own = model.sampling.steps, tuple(model.sampling.schedule)
    yield Method(PREDICTOR, most, model.predictor, own)
    yield from (Method(name, most, shortcut, own) for name, shortcut in FREE.items())
    exact = model.draw(batch, most, None)
    errors = {
        name: (model.draw(batch, most, shortcut) - exact).square().mean().item() for name, shortcut in FREE.items()
    }
    for name in sorted(FREE, key=errors.__getitem__)[:RIVALS]:
        for count in range(len(own), min(most, len(own) + MORE_FULL_STEPS + 1)):
            yield Method(name, most, FREE[name], model.measure_schedule(batch, FREE[name], count))


def _predictor_metrics(ours: MethodFigures, rows: list[MethodFigures]) -> dict[str, float]:
    def error_in_same_time(name: str) -> float:
        """Interpolates between the method's best settings. Beyond its slowest, that one counts."""
        best = {
            (row.steps, len(row.full_steps)): row for row in sorted(rows, key=lambda x: -x.mse) if row.method == name
        }
        by_time = sorted(best.values(), key=lambda row: row.ms)
        log_errors = np.log([row.mse + 1e-12 for row in by_time])
        return float(np.exp(np.interp(ours.ms, [row.ms for row in by_time], log_errors)))

    same_skips = min(row.mse for row in rows if "taylor" in row.method and row.full_steps == ours.full_steps)
    return {
        "speedup": rows[0].ms / ours.ms,
        "mse": ours.mse,
        "error_against_fewer_steps": ours.mse / error_in_same_time(FEWER),
        "error_against_taylor": ours.mse / (same_skips + 1e-12),
        "error_against_best_free": ours.mse / min(map(error_in_same_time, [FEWER, *FREE])),
    }
