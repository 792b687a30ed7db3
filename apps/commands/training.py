"""`seatrial train` and `seatrial probe`."""

import functools
import logging

from rich.table import Table

from apps.cluster import connection
from apps.result import Result, mebibytes, table
from conf.load import load
from conf.schema import Settings
from registry.stores import Stores
from serve.control.placement import GpuPlacer
from train.evaluation.report import curve_table, metrics_table
from train.launch import probe as prober
from train.launch import tracking, trainer
from train.run.folder import MODEL, RunFolder
from train.run.plan import prepare_run
from train.run.records import MetricsRow

log = logging.getLogger("seatrial")


def with_trained_base(settings: Settings) -> Settings:
    """Trains the base first, if `model.base=recipe:NAME` names the model that a recipe gives with its defaults."""
    if not settings.model.base.startswith("recipe:"):
        return settings
    name = settings.model.base.removeprefix("recipe:")
    log.info(f"First the base: {name}.")
    return settings.with_values({"model.base": train(load(name)).data["model"]})


def train(settings: Settings) -> Result:
    tracking.check(settings)
    settings = with_trained_base(settings)
    run = prepare_run(settings)
    with connection.connected():
        return finish(run, settings)


def placer_for(settings: Settings) -> GpuPlacer:
    """Returns a placer that opens the registry only on a cluster with GPUs."""
    return GpuPlacer(functools.cache(lambda: Stores.from_environment().registry()), settings.serve.start_timeout_s)


def finish(run: RunFolder, settings: Settings) -> Result:
    result = trainer.train(run, placer_for(settings))
    metrics, model = result.metrics, str(run / MODEL)
    data = {
        "run": run.location,
        "model": model,
        "metrics": metrics.to_json(),
        "reload_difference": result.reload_difference,
        "warnings": result.warnings,
        **(result.length or {}),
        **result.curves,
    }
    shown = metrics_table(
        {"validation, before": metrics.before, "validation": metrics.validation, metrics.split: metrics.final}
    )
    display: list[str | Table] = [table(shown.header, shown.rows)]
    for name, points in result.curves.items():
        curve = curve_table(points)
        display += [table(curve.header, curve.rows), f"That curve is plotted in {run / f'{name}.png'}."]
    if result.length and result.length["kept_step"] < result.length["steps"]:
        display.append("The model has the weights of step {kept_step} of {steps}, its best.".format(**result.length))
    for warning in result.warnings:
        log.warning(f"Warning: {warning}")
    return Result(data, [*display, f"The model is in {model}."])


def probe(settings: Settings) -> Result:
    settings = with_trained_base(settings)
    report = prober.probe(settings, connection.connected, placer_for(settings))

    def row(phase: str, step: MetricsRow) -> list[object]:
        sums = ", ".join(f"{key.rpartition('_')[2]} {value:.4g}" for key, value in step.items() if "abs_sum" in key)
        memory = " / ".join(str(mebibytes(value)) for key, value in step.items() if key.endswith("_bytes"))
        return [phase, step["global_step"], step["tokens"], step["loss"], sums, step["seconds"], memory]

    steps = [row(name, step) for name, phase in report.get("phases", {}).items() for step in phase["steps"]]
    display = [table(["phase", "step", "tokens", "loss", "sum of |gradient|", "seconds", "peak memory"], steps)]
    verdict = f"The probe {report['status']}. Its report is {report['report']}."
    if estimate := report.get("estimate"):
        usual, most = estimate["seconds"] / 60, estimate["seconds_at_most"] / 60
        verdict += f" The run's {estimate['steps']} steps will take about {usual:.1f} minutes, and at most {most:.1f}."
    return Result(report, [*display, verdict], 0 if report["status"] == "passed" else 1)
