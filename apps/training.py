"""`seatrial train` and `seatrial probe`."""

import functools
import logging
from typing import Any

from apps import cluster
from apps.result import Result, mebibytes, quality_table, table
from conf.load import load
from conf.schema import Settings
from registry.stores import Stores
from serve.control.placement import GpuPlacer
from train import probe as prober
from train import trainer
from train.plan import prepare_run
from train.run_folder import MODEL, RunFolder

log = logging.getLogger("seatrial")


def train_base(settings: Settings) -> None:
    """`model.base=recipe:NAME` stands for the model that this recipe gives with its own defaults."""
    if (name := settings.model.base.removeprefix("recipe:")) != settings.model.base:
        log.info(f"First the base: {name}.")
        settings.model.base = train(load(name)).data["model"]


def train(settings: Settings) -> Result:
    train_base(settings)
    run = prepare_run(settings)
    with cluster.connected():
        return finish(run, settings)


def _placer(settings: Settings) -> GpuPlacer:
    """It opens the registry only on a cluster with GPUs."""
    return GpuPlacer(functools.cache(lambda: Stores.from_environment().registry()), settings.serve.start_timeout_s)


def finish(run: RunFolder, settings: Settings) -> Result:
    result = trainer.train(run, _placer(settings))
    metrics, model = result["metrics"], str(run / MODEL)
    data = {
        "run": run.location,
        "model": model,
        "metrics": metrics,
        "reload_difference": result["reload_difference"],
    }
    rows = {"validation, before": metrics["before"], "validation": metrics["validation"], metrics["split"]: metrics}
    return Result(data, [quality_table(rows), f"The model is in {model}."])


def probe(settings: Settings) -> Result:
    train_base(settings)
    report = prober.probe(settings, cluster.connected, _placer(settings))

    def row(phase: str, step: dict[str, Any]) -> list[Any]:
        sums = ", ".join(f"{key.rpartition('_')[2]} {value:.4g}" for key, value in step.items() if "abs_sum" in key)
        memory = " / ".join(str(mebibytes(value)) for key, value in step.items() if key.endswith("_bytes"))
        return [phase, step["global_step"], step["tokens"], step["loss"], sums, step["seconds"], memory]

    steps = [row(name, step) for name, phase in report.get("phases", {}).items() for step in phase["steps"]]
    display = [table(["phase", "step", "tokens", "loss", "sum of |gradient|", "seconds", "peak memory"], steps)]
    verdict = f"The probe {report['status']}. Its report is {report['report']}."
    if estimate := report.get("estimate"):
        minutes = (estimate[key] / 60 for key in ("seconds", "seconds_at_most"))
        verdict += " The run's {} steps will take about {:.1f} minutes, and at most {:.1f}.".format(
            estimate["steps"], *minutes
        )
    return Result(report, [*display, verdict], 0 if report["status"] == "passed" else 1)
