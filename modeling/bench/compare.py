"""Measures each variant in a fresh process, and sets the results side by side."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from conf.schema import EngineSettings
from modeling import machine
from modeling.agreement import Agreement
from modeling.backends.base import Backend
from modeling.bench.measure import MIN_SECONDS, measure
from modeling.bench.subjects import Subject, from_config, from_folder
from modeling.kind import Fidelity
from modeling.kinds import uncached


def bare_config(name: str) -> Path | None:
    """The config that `name` is, or that it holds with no weights beside it."""
    path = Path(name).expanduser()
    if path.is_file():
        return path if path.suffix == ".json" else None
    return path / "config.json" if [file.name for file in path.glob("*")] == ["config.json"] else None


def compare_folders(folders: dict[str, Path], fidelity: type[Fidelity], engine: EngineSettings) -> dict[str, Any]:
    return _compare({name: partial(from_folder, folder, engine) for name, folder in folders.items()}, fidelity, engine)


def compare_random(config: Path, engine: EngineSettings, seconds: float = MIN_SECONDS) -> dict[str, Any]:
    """The third variant is the published method: eager, padded batches, and no option of ours."""
    loaders = {
        "bf16": partial(from_config, config, False, False, engine),
        "fp4": partial(from_config, config, True, False, engine),
        "fp4_padded": partial(from_config, config, True, True, uncached()),
    }
    return _compare(dict(loaders), Agreement, engine, seconds) | {"weights": "random"}


def _compare(
    loaders: dict[str, Callable[[Backend], Subject]],
    fidelity: type[Fidelity],
    engine: EngineSettings,
    seconds: float = MIN_SECONDS,
) -> dict[str, Any]:
    results = {}
    for name, load in loaders.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, load, engine.threads, seconds).result()
    answers = {name: [*map(torch.tensor, result.pop("outputs"))] for name, result in results.items()}
    found: Any = fidelity.of(answers["bf16"], answers["fp4"])
    return {
        "results": results,
        "fidelity": asdict(found) | {"summary": str(found)},
        "device": results["bf16"]["device"],
        "engine": asdict(engine),
        "versions": machine.versions(),
    }


def rows(report: dict[str, Any]) -> list[list[str]]:
    """A table, with its header first."""
    results = list(report["results"].values())
    table = [["", *report["results"]], ["load, s", *(f"{r['load_s']:.1f}" for r in results)]]
    for key in (key for key in results[0] if key.endswith("_bytes")):
        table.append(
            [
                f"{key.removesuffix('_bytes').replace('_', ' ')}, MiB",
                *(f"{r[key] / 2**20:,.1f}" for r in results),
            ]
        )
    for size in results[0]["batches"]:
        for key, label in (("p50_ms", "p50, ms"), ("p95_ms", "p95, ms"), ("requests_per_s", "requests/s")):
            table.append([f"batch {size}: {label}", *(f"{r['batches'][size][key]:.1f}" for r in results)])
    return table


def notes(report: dict[str, Any]) -> list[str]:
    results = report["results"]
    lines = [f"On {report['device']}."]
    lines += [f"{name} ran: {'; '.join(result['kernels'])}." for name, result in results.items()]
    for other in (name for name in results if name != "fp4"):
        ratios = (
            f"{batch['requests_per_s'] / results[other]['batches'][size]['requests_per_s']:.2f}x at batch {size}"
            for size, batch in results["fp4"]["batches"].items()
        )
        lines.append(f"fp4 against {other}, requests/s: {', '.join(ratios)}.")
    return [*lines, f"fp4 against bf16: {report['fidelity']['summary']}."]
