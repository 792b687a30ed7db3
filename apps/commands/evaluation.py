"""`seatrial eval`. What it measures is up to the model's kind."""

import json

from apps.commands.models import reports_folder
from apps.commands.naming import named_model
from apps.result import Result, table
from conf.kinds import DEFAULT_KIND
from conf.schema import Settings
from modeling.backends import machine
from modeling.kinds.lookup import kind_of
from train.evaluation.base import evaluator_of
from train.evaluation.report import Table


def evaluate(model: str, settings: Settings) -> Result:
    machine.claim(settings.engine.threads)
    open_model, settings = named_model(model, settings)
    source, folder = open_model(), reports_folder(settings, "eval")
    evaluation = evaluator_of(kind_of(source, settings.kind, DEFAULT_KIND)).evaluate(source, settings, folder)
    (folder / "eval.json").write_text(json.dumps(evaluation.figures, indent=1))
    display = [table(part.header, part.rows) if isinstance(part, Table) else part for part in evaluation.display]
    return Result(evaluation.figures, [*display, f"The report and its pictures are in {folder}."])
