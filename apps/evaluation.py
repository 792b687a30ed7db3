"""`seatrial eval`: what it means depends on the kind of model."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from apps import plots
from apps.models import reports_folder
from apps.result import Result, quality_table, table
from conf.schema import Settings
from modeling import machine
from modeling.backends.select import default_backend
from modeling.image.kind import ImageKind
from modeling.image.report import compare_methods
from modeling.kinds import kind_of, load_model
from modeling.samples import read_samples
from modeling.source import Source, open_source
from train import evaluate as evaluator
from train.recipes import RECIPES

Found = tuple[dict[str, Any], list[Any]]  # the report, and what is shown of it


def _decisions(source: Source, settings: Settings, folder: Path) -> Found:
    report = evaluator.evaluate(source, settings)
    report["plot"] = str(plots.reliability(report["reliability"], folder / "reliability.png"))
    mistakes = table(["question", "truth", "answer", "count"], (list(row.values()) for row in report["confusions"]))
    figures = quality_table(dict(list(report["questions"].items())[:50]) | {"(all)": report["metrics"]})
    return report, [figures, "The commonest confusions:", mistakes]


def _pictures(source: Source, settings: Settings, folder: Path) -> Found:
    model = ImageKind().load(source, settings.engine, default_backend())
    prompts = sorted({body["prompt"] for body in read_samples(source.folder, "image").validation})
    report, pictures = compare_methods(model, prompts)
    report["plot"] = str(plots.time_against_error(report["methods"], folder / "methods.png"))
    report["grid"] = str(plots.grid(pictures, folder / "samples.png"))
    rows = ([row["method"], row["steps"], row["ms"], f"{row['mse']:.5f}"] for row in report["methods"])
    display: list[Any] = [table(["", "steps", "ms a picture", "squared error"], rows)]
    return report, display + [quality_table({"predictor": report["metrics"]})] * bool(report["metrics"])


def _as_in_training(name: str, source: Source, settings: Settings, folder: Path) -> Found:
    """The figures that the recipe of this name reports."""
    recipe = RECIPES[name]
    with evaluator.test_rows(settings, (intake := recipe.intake(settings, source)).read, intake.measure) as (rows, _):
        model = load_model(source, recipe.kind, settings.engine)
        return {"metrics": (found := recipe.score(model, rows, settings))}, [quality_table({"test": found})]


REPORTS: dict[str, Callable[[Source, Settings, Path], Found]] = {
    "decision": _decisions,
    "chat": partial(_as_in_training, "sft"),
    "reward": partial(_as_in_training, "reward"),
    "image": _pictures,
}


def evaluate(model: str, settings: Settings) -> Result:
    machine.claim(settings.engine.threads)
    source, folder = open_source(model, settings.model.revision), reports_folder(settings, "eval")
    report, display = REPORTS[kind_of(source, settings.kind, "decision")](source, settings, folder)
    (folder / "eval.json").write_text(json.dumps(report, indent=1))
    return Result(report, [*display, f"The report and its pictures are in {folder}."])
