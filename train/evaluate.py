"""Quality figures of a saved decision model on a labelled file."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.schema import Settings
from modeling.chat.render import Renderer
from modeling.chat.request import ChatRequest
from modeling.decision.model import Encoder
from modeling.image.folder import read_sampling
from modeling.image.model import Encoder as ImageEncoder
from modeling.kind import Model
from modeling.kinds import kind_of, load_model
from modeling.samples import MAX_CALIBRATION, MAX_VALIDATION
from modeling.source import Source
from train import quality
from train.data.chats import read_conversations
from train.data.decisions import DecisionReader
from train.data.images import read_prompts
from train.data.order import batch_at
from train.data.staging import Measure, Reader, Rows, Staged, by_input, stage

log = logging.getLogger("seatrial")

BATCH_ROWS = 64


@contextmanager
def test_rows(settings: Settings, read: Reader, measure: Measure) -> Iterator[tuple[Rows, Staged]]:
    if not settings.data.test:
        raise InputError("Name the labelled file with data.test=FILE.")
    with tempfile.TemporaryDirectory() as scratch:
        staged = stage(settings.data.test, read, measure, path := Path(scratch) / "test.arrow")
        if staged.too_long:
            log.warning(f"{settings.data.test}: left out {staged.too_long} rows that are too long.")
        yield Rows(path), staged


def evaluate(source: Source, settings: Settings) -> dict[str, Any]:
    model = load_model(source, kind_of(source, settings.kind, "decision"), settings.engine)
    with test_rows(settings, _reader(source, settings), by_input(model.encode)) as (rows, staged):
        predictions = predict(model, rows)
    return {
        "metrics": quality.metrics(predictions),
        "questions": quality.by_question(predictions),
        "confusions": quality.confusions(predictions),
        "reliability": quality.reliability(predictions),
        "rows": staged.rows,
        "rows_too_long": staged.too_long,
    }


def predict(model: Model, rows: Rows) -> list[quality.Prediction]:
    return [prediction for batch in rows.batches(BATCH_ROWS) for prediction in quality.predict(model, batch)]


def sample_inputs(source: Source, kind: str, settings: Settings) -> list[dict[str, Any]]:
    """Requests drawn from `data.train`, for a model that should be calibrated and stressed on them."""
    read, encode = _INPUTS[kind](source, settings)
    with tempfile.TemporaryDirectory() as scratch:
        stage(str(settings.data.train), read, by_input(encode), path := Path(scratch) / "rows")
        rows = Rows(path)
        chosen = batch_at(0, min(len(rows), MAX_CALIBRATION + MAX_VALIDATION), len(rows), seed=0)
        return [row["input"] for row in rows.read(chosen)]


def _reader(source: Source, settings: Settings) -> DecisionReader:
    """A table asks the one question that the model was trained on, with all of its options."""
    trained = source.manifest and source.manifest.data_hash and source.manifest.examples
    asked = [example["input"]["questions"] for example in trained or []]
    single = asked and len(asked[0]) == 1 and all(questions == asked[0] for questions in asked)
    return DecisionReader(settings.data, asked[0] if single and not settings.data.question else None)


def _chat_encoder(source: Source, settings: Settings) -> Callable[[dict[str, Any]], ChatRequest]:
    renderer = Renderer(source, settings.chat.template)
    return lambda body: ChatRequest(renderer.prompt(body["messages"], renderer.max_positions // 2), body["max_tokens"])


_INPUTS: dict[str, Callable[[Source, Settings], tuple[Reader, Any]]] = {
    "decision": lambda source, settings: (_reader(source, settings), Encoder(source)),
    "chat": lambda source, settings: (read_conversations, _chat_encoder(source, settings)),
    "image": lambda source, _: (partial(read_prompts, seeds=1), ImageEncoder(source, read_sampling(source).size)),
}
