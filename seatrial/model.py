"""A model that stays loaded, and answers without a service."""

import itertools
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Self, cast

from seatrial.api import Run, Submission, model_name
from seatrial.errors import InputError
from seatrial.frames import Frame, as_table
from seatrial.process import Command, Json, Location, Settings, overrides

CHUNK_ROWS = 1024


class Model:
    """Its process ends with `close`, at the end of a `with` block, or when the object is no longer used."""

    def __init__(self, command: Command) -> None:
        self._command, self._lock, self._close = command, threading.Lock(), weakref.finalize(self, command.finish)
        with command.stopped_if_interrupted():
            self.kind: str = command.receive()["kind"]

    def predict(self, texts: Iterable[str | Mapping[str, object]] | Frame) -> list[Json]:
        """Returns the columns that `seatrial predict` would add, for each text or row. A bad row gets an `error`."""
        if isinstance(texts, str | Mapping):
            raise InputError("predict takes a list of texts or of rows: put a single one in a list.")
        is_table = hasattr(texts, "columns") or not isinstance(texts, Iterable)  # a single column is a list of texts
        rows = iter(as_table(texts).to_pylist() if is_table else cast(Iterable[object], texts))
        answers: list[Json] = []
        with self._lock:
            if self._command.process.poll() is not None:
                raise InputError("This model is closed: load it again.")
            while chunk := [_row(row) for row in itertools.islice(rows, CHUNK_ROWS)]:
                with self._command.stopped_if_interrupted():  # or its next call would get this one's answers
                    self._command.send([len(answers) + 1, chunk])
                    answers += ({"error": x} if isinstance(x, str) else x for x in self._command.receive())
        return answers

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _row(row: object) -> str | dict[str, object]:
    """An empty cell of a data frame, which is None or NaN, counts as an empty text."""
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    is_missing = not isinstance(row, str) and str(row) in ("None", "nan", "<NA>")
    return "" if is_missing else str(row)


def load(model: Location | Run | Submission, *, settings: Settings | None = None) -> Model:
    """Takes a folder, a hub name, or a submission's id or name."""
    return Model(Command("answer", model_name(model), *overrides(settings)))
