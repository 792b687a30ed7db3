"""What `seatrial eval` and `seatrial submit` need to know about a kind of model."""

import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from conf.body import Body
from conf.errors import InputError
from conf.kinds import kinds
from conf.schema import Settings
from modeling.folder.gate_rows import GateRow
from modeling.folder.source import Source
from modeling.kinds.lookup import kind_named
from modeling.kinds.samples import MAX_CALIBRATION, MAX_VALIDATION
from train.data.order import batch_at
from train.data.staging import Measure, Reader, Row, Rows, RowT, Staged, stage
from train.evaluation.labelling import Labeller
from train.evaluation.report import Evaluation
from train.recipes import gate
from train.recipes.base import Recipe

log = logging.getLogger("seatrial")


class Evaluator(ABC):
    @abstractmethod
    def evaluate(self, source: Source, settings: Settings, folder: Path) -> Evaluation:
        """Measures the model, and saves any pictures in `folder`."""

    @abstractmethod
    def inputs(self, source: Source, settings: Settings) -> tuple[Reader[Row], Measure[Row]]:
        """Returns how a user's file is read as requests for this model, and how their tokens are counted."""

    def labeller(self, source: Source, settings: Settings) -> Labeller:
        raise InputError(f"{source.folder} is of a kind that labels no file: name a decision or a chat model.")


def evaluator_of(kind: str) -> Evaluator:
    return resolve_name(kinds()[kind].evaluator)()


@contextmanager
def test_rows(settings: Settings, read: Reader[RowT], measure: Measure[RowT]) -> Iterator[tuple[Rows[RowT], Staged]]:
    if not settings.data.test:
        raise InputError("Name the labelled file with data.test=FILE.")
    with tempfile.TemporaryDirectory() as scratch:
        staged = stage(
            settings.data.test, read, measure, path := Path(scratch) / "test.arrow", encoding=settings.data.encoding
        )
        if staged.too_long:
            log.warning(f"{settings.data.test}: left out {staged.too_long} rows that are too long.")
        yield Rows(path), staged


def gate_rows_in_file(
    settings: Settings, recipe: type[Recipe], read: Reader[RowT], measure: Measure[RowT]
) -> list[GateRow]:
    """Returns the rows of `quality.data`, labelled as `recipe` labels its own."""
    with tempfile.TemporaryDirectory() as scratch:
        stage(
            str(settings.quality.data),
            read,
            measure,
            path := Path(scratch) / "rows",
            kind_named(recipe.kind).subject,
            settings.data.encoding,
        )
        return gate.labelled(Rows(path), recipe.gate_row, settings)


def sample_inputs(source: Source, kind: str, settings: Settings) -> list[Body]:
    """Returns requests drawn from `data.train`, for a model that should be calibrated and stressed on them."""
    read, measure = evaluator_of(kind).inputs(source, settings)
    with tempfile.TemporaryDirectory() as scratch:
        stage(str(settings.data.train), read, measure, path := Path(scratch) / "rows", encoding=settings.data.encoding)
        rows = Rows[Row](path)
        chosen = batch_at(0, min(len(rows), MAX_CALIBRATION + MAX_VALIDATION), len(rows), seed=0)
        return [row["input"] for row in rows.read(chosen)]
