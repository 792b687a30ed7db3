"""Quality figures of a saved decision model on a labelled file."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.schema import Settings
from modeling.decision.model import Encoder
from modeling.image.folder import read_sampling
from modeling.image.model import Encoder as ImageEncoder
from modeling.kind import Model
from modeling.kinds import kind_of, load_model
from modeling.samples import MAX_CALIBRATION, MAX_VALIDATION
from modeling.source import Source
from train import quality
from train.data.decisions import DecisionReader
from train.data.images import read_prompts
from train.data.order import batch_at, share_out
from train.data.staging import Reader, Rows, stage

log = logging.getLogger("seatrial")

BATCH_ROWS = 64


def evaluate(source: Source, settings: Settings) -> dict[str, Any]:
    if not settings.data.test:
        raise InputError("Name the labelled file with data.test=FILE.")
    model = load_model(source, kind_of(source, settings.kind, "decision"), settings.engine)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "test.arrow"
        staged = stage(settings.data.test, _reader(source, settings), model.encode, path)
        if staged.too_long:
            log.warning(f"{settings.data.test}: left out {staged.too_long} rows that are too long.")
        predictions = predict(model, Rows(path))
    return {
        "metrics": quality.metrics(predictions),
        "questions": quality.by_question(predictions),
        "confusions": quality.confusions(predictions),
        "reliability": quality.reliability(predictions),
        "rows": staged.rows,
        "rows_too_long": staged.too_long,
    }


def predict(model: Model, rows: Rows) -> list[quality.Prediction]:
    return [p for piece in share_out(len(rows), 1, 0, BATCH_ROWS) for p in quality.predict(model, rows.read(piece))]


def sample_inputs(source: Source, kind: str, settings: Settings) -> list[dict[str, Any]]:
    """Requests drawn from `data.train`, for a model that should be calibrated and stressed on them."""
    read, encode = _INPUTS[kind](source, settings)
    with tempfile.TemporaryDirectory() as scratch:
        stage(str(settings.data.train), read, encode, path := Path(scratch) / "rows")
        rows = Rows(path)
        chosen = batch_at(0, min(len(rows), MAX_CALIBRATION + MAX_VALIDATION), len(rows), seed=0)
        return [row["input"] for row in rows.read(chosen)]


def _reader(source: Source, settings: Settings) -> DecisionReader:
    """A table asks the one question that the model was trained on, with all of its options."""
    trained = source.manifest and source.manifest.data_hash and source.manifest.examples
    asked = [example["input"]["questions"] for example in trained or []]
    single = asked and len(asked[0]) == 1 and all(questions == asked[0] for questions in asked)
    return DecisionReader(settings.data, asked[0] if single and not settings.data.question else None)


_INPUTS: dict[str, Callable[[Source, Settings], tuple[Reader, Any]]] = {
    "decision": lambda source, settings: (_reader(source, settings), Encoder(source)),
    "image": lambda source, _: (partial(read_prompts, seeds=1), ImageEncoder(source, read_sampling(source).size)),
}
