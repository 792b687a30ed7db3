"""Measures a decision model on a labelled file."""

import itertools
import logging
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from conf.schema import Settings
from modeling.backends.select import default_backend
from modeling.folder.gate_rows import GateRow
from modeling.folder.source import Source
from modeling.kinds.decision.encoder import Encoder
from modeling.kinds.decision.kind import DecisionKind
from modeling.kinds.decision.trained import Trained
from train.data.decisions import DecisionReader
from train.data.labels import is_multi_label
from train.data.staging import Measure, Reader, Row, by_input
from train.evaluation import plots
from train.evaluation.base import Evaluator, gate_rows_in_file, test_rows
from train.evaluation.labelling import DecisionLabeller
from train.evaluation.report import Evaluation, Table, curve_table, metrics_table
from train.recipes.decision import quality
from train.recipes.decision.recipe import DecisionRecipe
from train.recipes.decision.report import findings

log = logging.getLogger("seatrial")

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
    coverage: list[dict[str, float]]
    coverage_plot: str
    warnings: list[str]


class DecisionEvaluator(Evaluator):
    def evaluate(self, source: Source, settings: Settings, folder: Path) -> Evaluation:
        model = DecisionKind().serve(source, settings, default_backend())
        with test_rows(settings, _reader(source, settings), by_input(model.encode)) as (rows, staged):
            predictions = quality.predict_all(model, rows)
            first = model.encode(rows.read([0])[0]["input"])
        bins, found = quality.reliability(predictions), findings(model, predictions)
        report = DecisionReport(
            metrics=quality.metrics(predictions) | found.figures,
            questions=quality.by_question(predictions),
            confusions=quality.confusions(predictions),
            reliability=bins,
            rows=staged.rows,
            rows_too_long=staged.too_long,
            plot=str(plots.reliability(bins, folder / "reliability.png")),
            coverage=found.curves["coverage"],
            coverage_plot=str(plots.curve(found.curves["coverage"], folder / "coverage.png")),
            warnings=found.warnings + [question.warning for question in first.asked if question.warning],
        )
        for warning in report.warnings:
            log.warning(f"Warning: {warning}")
        shown = dict(itertools.islice(report.questions.items(), SHOWN_QUESTIONS)) | {"(all)": report.metrics}
        mistakes = Table(["question", "truth", "answer", "count"], [astuple(row) for row in report.confusions])
        kept = "If only the surest answers are kept:", curve_table(report.coverage)
        return Evaluation(asdict(report), [metrics_table(shown), "The commonest confusions:", mistakes, *kept])

    def inputs(self, source: Source, settings: Settings) -> tuple[Reader[Row], Measure[Row]]:
        return _reader(source, settings), by_input(Encoder(source))

    def labeller(self, source: Source, settings: Settings) -> DecisionLabeller:
        return DecisionLabeller(source, settings)


def read_gate_rows(source: Source, settings: Settings) -> list[GateRow]:
    return gate_rows_in_file(settings, DecisionRecipe, _reader(source, settings), by_input(Encoder(source)))


def _reader(source: Source, settings: Settings) -> DecisionReader:
    """Returns a reader. A table asks what the model was trained on, with all of its labels."""
    trained = Trained.of(source.folder)
    is_of_a_table = (len(trained.questions) == 1 or is_multi_label(trained.parsed)) and not settings.data.question
    return DecisionReader(settings.data, trained.questions if is_of_a_table else None)
