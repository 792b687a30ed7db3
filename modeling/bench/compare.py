"""Measures each variant in a fresh process, and sets the results side by side."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch

from conf.schema import EngineSettings
from modeling.backends import machine
from modeling.backends.base import Backend
from modeling.bench.measure import MIN_SECONDS, Measurement, measure
from modeling.bench.subjects import Subject, from_config, from_folder
from modeling.kinds.agreement import Agreement
from modeling.kinds.base import Fidelity
from modeling.kinds.lookup import uncached


@dataclass(frozen=True)
class Comparison:
    results: dict[str, Measurement]  # by variant; "bf16" and "fp4" are always there
    fidelity: Fidelity
    engine: EngineSettings
    random_weights: bool = False

    def to_json(self) -> dict[str, object]:
        report: dict[str, object] = {
            "results": {name: result.to_json() for name, result in self.results.items()},
            "fidelity": asdict(self.fidelity) | {"summary": str(self.fidelity)},
            "device": self.results["bf16"].device,
            "engine": asdict(self.engine),
            "versions": machine.versions(),
        }
        if self.random_weights:
            report["weights"] = "random"
        return report

    def rows(self) -> list[list[str]]:
        """Returns a table, with its header first."""
        results = list(self.results.values())
        table = [["", *self.results], ["load, s", *(f"{r.load_s:.1f}" for r in results)]]
        for key in results[0].memory:
            label = key.removesuffix("_bytes").replace("_", " ")
            table.append([f"{label}, MiB", *(f"{r.memory[key] / 2**20:,.1f}" for r in results)])
        for size in results[0].batches:
            for key, label in (("p50_ms", "p50, ms"), ("p95_ms", "p95, ms"), ("requests_per_s", "requests/s")):
                table.append([f"batch {size}: {label}", *(f"{getattr(r.batches[size], key):.1f}" for r in results)])
        return table

    def notes(self) -> list[str]:
        lines = [f"On {self.results['bf16'].device}."]
        lines += [f"{name} ran: {'; '.join(result.kernels)}." for name, result in self.results.items()]
        for name, other in self.results.items():
            if name != "fp4":
                ratios = (
                    f"{batch.requests_per_s / other.batches[size].requests_per_s:.2f}x at batch {size}"
                    for size, batch in self.results["fp4"].batches.items()
                )
                lines.append(f"fp4 against {name}, requests/s: {', '.join(ratios)}.")
        return [*lines, f"fp4 against bf16: {self.fidelity}."]


def bare_config(name: str) -> Path | None:
    """Returns the config that `name` is, or that it holds with no weights beside it."""
    path = Path(name).expanduser()
    if path.is_file():
        return path if path.suffix == ".json" else None
    return path / "config.json" if [file.name for file in path.glob("*")] == ["config.json"] else None


def compare_folders(folders: dict[str, Path], fidelity: type[Fidelity], engine: EngineSettings) -> Comparison:
    return _compare({name: partial(from_folder, folder, engine) for name, folder in folders.items()}, fidelity, engine)


def compare_random(config: Path, engine: EngineSettings, seconds: float = MIN_SECONDS) -> Comparison:
    """Compares random weights.

    The third variant is the published method: eager, padded batches, and no option of ours.
    """
    loaders = {
        "bf16": partial(from_config, config, False, False, engine),
        "fp4": partial(from_config, config, True, False, engine),
        "fp4_padded": partial(from_config, config, True, True, uncached()),
    }
    return replace(_compare(dict(loaders), Agreement, engine, seconds), random_weights=True)


def _compare(
    loaders: dict[str, Callable[[Backend], Subject]],
    fidelity: type[Fidelity],
    engine: EngineSettings,
    seconds: float = MIN_SECONDS,
) -> Comparison:
    results, answers = {}, {}
    for name, load in loaders.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name], outputs = process.submit(measure, load, engine.threads, seconds).result()
        answers[name] = [torch.tensor(output) for output in outputs]
    return Comparison(results, fidelity.of(answers["bf16"], answers["fp4"]), engine)
