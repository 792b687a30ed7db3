"""Time against error from the many-step teacher, for the predictor and for each cheaper thing one could do."""

import itertools
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from modeling.image.model import ImageModel
from modeling.image.predictor import Shortcut, reuse, taylor

FIRST_SEED = 10**9  # training counts its seeds from 0
BATCHES, BATCH_TOKENS = 5, 1024


@dataclass(frozen=True)
class Method:
    name: str
    steps: int
    shortcut: Shortcut | None = None


def compare_methods(model: ImageModel, prompts: list[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The figures, and the first batch of pictures by the methods that are worth a look."""
    most = model.sampling.steps
    fewer = [
        Method("fewer steps", n) for n in sorted({max(1, round(most * share / 16)) for share in (2, 4, 5, 6, 7, 8, 12)})
    ]
    shortcuts: dict[str, Any] = (
        {"predictor": model.predictor, "reuse": reuse, "taylor": taylor} if model.predictor else {}
    )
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

    rows: dict[Method, dict[str, Any]] = {}
    for method in methods:
        errors = [(a - b).square().mean().item() for a, b in zip(pictures[method], pictures[teacher], strict=True)]
        ms = 1000 * statistics.median(seconds[method]) / size
        rows[method] = {"method": method.name, "steps": method.steps, "ms": ms, "mse": statistics.fmean(errors)}
    report: dict[str, Any] = {"methods": list(rows.values()), "pictures": BATCHES * size, "batch": size, "metrics": {}}
    shown = [teacher]
    if shortcuts:
        ours, plain = rows[methods[-3]], sorted((rows[method] for method in fewer), key=lambda row: row["ms"])
        in_same_time = np.exp(
            np.interp(ours["ms"], [r["ms"] for r in plain], np.log([r["mse"] + 1e-12 for r in plain]))
        )
        report["metrics"] = {
            "speedup": rows[teacher]["ms"] / ours["ms"],
            "mse": ours["mse"],
            "error_against_fewer_steps": ours["mse"] / float(in_same_time),
        }
        shown += [methods[-3], min(fewer, key=lambda method: abs(rows[method]["ms"] - ours["ms"])), *methods[-2:]]
    return report, {f"{method.name} ({method.steps})": pictures[method][0] for method in shown}
