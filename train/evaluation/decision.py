"""Measures a decision model on a labelled file."""

import itertools
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import cast

from conf.schema import Settings
from modeling.folder.gate_rows import GateRow
from modeling.folder.source import Source
from modeling.kinds.decision.model import Encoder
from modeling.kinds.decision.request import DecisionBody, parse_questions
from modeling.kinds.lookup import load_model
from train.data.decisions import DecisionReader
from train.data.labels import is_multi_label
from train.data.staging import Measure, Reader, Row, by_input
from train.evaluation import plots
from train.evaluation.base import Evaluator, gate_rows_in_file, test_rows
from train.evaluation.report import Evaluation, Table, metrics_table
from train.recipes.decision import quality
from train.recipes.decision.recipe import DecisionRecipe

SHOWN_QUESTIONS = 50


@dataclass(frozen=True)
class DecisionReport:
    metrics: dict[str, float]
    questions: dict[str, dict[str, float]]  # the same figures for each question
    confusions: list[quality.Confusion]
    reliability: list[quality.ReliabilityBin]
    rows: int
    rows_too_long: int
    plot: str


class DecisionEvaluator(Evaluator):
    def evaluate(self, source: Source, settings: Settings, folder: Path) -> Evaluation:
        model = load_model(source, "decision", settings.engine)
        with test_rows(settings, _reader(source, settings), by_input(model.encode)) as (rows, staged):
            predictions = quality.predict_all(model, rows)
        bins = quality.reliability(predictions)
        report = DecisionReport(
            metrics=quality.metrics(predictions),
            questions=quality.by_question(predictions),
            confusions=quality.confusions(predictions),
            reliability=bins,
            rows=staged.rows,
            rows_too_long=staged.too_long,
            plot=str(plots.reliability(bins, folder / "reliability.png")),
        )
        shown = dict(itertools.islice(report.questions.items(), SHOWN_QUESTIONS)) | {"(all)": report.metrics}
        mistakes = Table(["question", "truth", "answer", "count"], [astuple(row) for row in report.confusions])
        return Evaluation(asdict(report), [metrics_table(shown), "The commonest confusions:", mistakes])

    def inputs(self, source: Source, settings: Settings) -> tuple[Reader[Row], Measure[Row]]:
        return _reader(source, settings), by_input(Encoder(source))


def read_gate_rows(source: Source, settings: Settings) -> list[GateRow]:
    return gate_rows_in_file(settings, DecisionRecipe, _reader(source, settings), by_input(Encoder(source)))


def _reader(source: Source, settings: Settings) -> DecisionReader:
    """Returns a reader. A table asks what the model was trained on, with all of its labels."""
    examples = source.manifest.examples if source.manifest and source.manifest.data_hash else []
    asked = [cast(DecisionBody, example["input"])["questions"] for example in examples]
    is_fixed = asked and all(questions == asked[0] for questions in asked) and not settings.data.question
    is_of_a_table = is_fixed and (len(asked[0]) == 1 or is_multi_label(parse_questions(asked[0])))
    return DecisionReader(settings.data, asked[0] if is_of_a_table else None)
