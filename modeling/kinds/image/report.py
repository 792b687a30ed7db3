"""Time against error from the many-step teacher, for the predictor and for each cheaper thing one could do."""

import itertools
import statistics
import time
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from modeling.kinds.image.model import ImageModel
from modeling.kinds.image.predictor import Shortcut, reuse, taylor

FIRST_SEED = 10**9  # training counts its seeds from 0
BATCHES, BATCH_TOKENS = 5, 1024


@dataclass(frozen=True)
class Method:
    name: str
    steps: int
    shortcut: Shortcut | None = None


@dataclass(frozen=True)
class MethodFigures:
    method: str
    steps: int
    ms: float  # for one picture
    mse: float  # from the teacher's picture


@dataclass(frozen=True)
class MethodsReport:
    methods: list[MethodFigures]  # the teacher comes first
    pictures: int
    batch: int
    metrics: dict[str, float]  # of the predictor, if there is one


def compare_methods(model: ImageModel, prompts: list[str]) -> tuple[MethodsReport, dict[str, Tensor]]:
    """Returns the figures, and the first batch of pictures by the methods that are worth a look."""
    most = model.sampling.steps
    step_counts = {max(1, round(most * sixteenths / 16)) for sixteenths in (2, 4, 5, 6, 7, 8, 12)}
    fewer = [Method("fewer steps", steps) for steps in sorted(step_counts)]
    shortcuts: dict[str, Shortcut] = {}
    if model.predictor:
        shortcuts = {"predictor": model.predictor, "reuse": reuse, "taylor": taylor}
    methods = [teacher := Method("teacher", most), *fewer, *(Method(name, most, s) for name, s in shortcuts.items())]
    requests = (model.encode({"prompt": p, "seed": s}) for s, p in enumerate(itertools.cycle(prompts), FIRST_SEED))
    size = max(1, BATCH_TOKENS // model.encode.patches)

    seconds: dict[Method, list[float]] = {method: [] for method in methods}
    pictures: dict[Method, list[Tensor]] = {method: [] for method in methods}
    for _ in range(BATCHES):
        batch = list(itertools.islice(requests, size))
        for method in methods:  # in turns, so that a noisy moment hits them all
            started = time.perf_counter()
            pictures[method].append(model.draw(batch, method.steps, method.shortcut))
            seconds[method].append(time.perf_counter() - started)

    rows: dict[Method, MethodFigures] = {}
    for method in methods:
        errors = [(a - b).square().mean().item() for a, b in zip(pictures[method], pictures[teacher], strict=True)]
        ms = 1000 * statistics.median(seconds[method]) / size
        rows[method] = MethodFigures(method.name, method.steps, ms, statistics.fmean(errors))
    metrics, shown = {}, [teacher]
    if shortcuts:
        predicted, *free = methods[-len(shortcuts) :]
        metrics = _predictor_metrics(rows[predicted], rows[teacher], [rows[method] for method in fewer])
        as_fast = min(fewer, key=lambda method: abs(rows[method].ms - rows[predicted].ms))
        shown += [predicted, as_fast, *free]
    report = MethodsReport(list(rows.values()), BATCHES * size, size, metrics)
    return report, {f"{method.name} ({method.steps})": pictures[method][0] for method in shown}


def _predictor_metrics(ours: MethodFigures, teacher: MethodFigures, fewer: list[MethodFigures]) -> dict[str, float]:
    by_time = sorted(fewer, key=lambda row: row.ms)
    log_errors = np.log([row.mse + 1e-12 for row in by_time])
    error_in_same_time = float(np.exp(np.interp(ours.ms, [row.ms for row in by_time], log_errors)))
    return {
        "speedup": teacher.ms / ours.ms,
        "mse": ours.mse,
        "error_against_fewer_steps": ours.mse / error_in_same_time,
    }
