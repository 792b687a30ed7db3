"""Labelled decisions from a table or from requests with labels."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from conf.errors import InputError
from conf.schema import DataSettings
from modeling.kinds.decision.assets import DATA_URL, Asset, parse_assets
from modeling.kinds.decision.request import (
    MAX_QUESTIONS,
    DecisionBody,
    Question,
    QuestionBody,
    Request,
    parse_questions,
)
from modeling.kinds.request import RequestError
from train.data.files import DataFile
from train.data.labels import cell_text, is_mark, is_multi_label, labels_in, marked, questions_of, yes_or_no_questions
from train.data.records import Record, is_empty, read_records
from train.data.staging import Row
from train.data.tables import column_key

TEXT_COLUMNS = (
    "text",
    "state",
    "message",
    "sentence",
    "input",
    "utterance",
    "query",
    "content",
    "body",
    "review",
)
LABEL_COLUMNS = ("label", "category", "intent", "class", "target", "labels", "topic", "sentiment", "answer")
PICTURE_COLUMNS = ("image", "images", "picture")
LABEL_FIELDS = ("labels", "answers", "expected", "gold")
# A column that names its row, or its time. `intent_id` is a label all the same.
_IDENTIFIER = re.compile(rf"(?!({'|'.join(LABEL_COLUMNS)})_)(.*_)?(id|uuid|guid|index|idx|no|number|at|date|time)|#")
_SIDES = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}


class DecisionRow(Row):
    input: DecisionBody
    targets: dict[str, dict[str, float]]  # for each question, the probability of each labelled option


class DecisionReader:
    """A table's question takes its options from the first table read, unless `table_question` gives it."""

    def __init__(self, settings: DataSettings, table_question: Mapping[str, QuestionBody] | None = None) -> None:
        self._settings = settings
        self._texts = (column_key(settings.text_column),) if settings.text_column else TEXT_COLUMNS
        self._labels = (column_key(settings.label_column),) if settings.label_column else LABEL_COLUMNS
        self._table = parse_questions(table_question) if table_question else None
        self._marks: list[str] | None = None  # the columns of 0 and 1, if a table has one for each label

    def __call__(self, file: DataFile) -> Iterator[tuple[Record, DecisionRow]]:
        self._marks = None
        for record in self._records(file):
            try:
                row = _request_row(record) if "questions" in record.fields else self._table_row(file, record)
            except RequestError as error:
                raise record.error(str(error)) from None
            yield record, row

    def _records(self, file: DataFile) -> Iterator[Record]:
        return read_records(file, (*self._texts, *self._labels, *PICTURE_COLUMNS, "questions"))

    def _table_row(self, file: DataFile, record: Record) -> DecisionRow:
        if self._marks is None:
            self._marks = self._mark_columns(file, record)
        if self._marks:
            self._table = self._table or yes_or_no_questions(self._marks, self._settings)
            text, labels = state_in(record, self._settings.text_column, self._marks), marked(record, self._marks)
        else:
            text, labels, column = self._cells(record)
        if not self._table:
            rows = (self._cells(other)[1] for other in self._records(file))
            self._table = questions_of(file.name, column, rows, self._settings, column in self._labels)
        request = Request(text, self._table, pictures_in(record)).to_json()
        if is_multi_label(self._table):
            return {"input": request, "targets": _yes_or_no(record, self._table, labels)}
        [(name, question)] = self._table.items()
        if len(labels) != 1:
            raise record.error(f"it has {len(labels)} labels, and each training row has one")
        return {"input": request, "targets": {name: _target(record, name, question, labels[0])}}

    def _mark_columns(self, file: DataFile, first: Record) -> list[str]:
        """Returns the columns that hold only 0 and 1, if there are several and none has a label's name."""
        if self._settings.label_column or any(key in self._labels for key in first.fields):
            return []
        if self._table:  # a test file may well lack a label, or have it in every row
            columns = [name for name in self._table if name in first.fields] if is_multi_label(self._table) else []
            if columns and (lacking := [name for name in self._table if name not in columns]):
                raise first.error(f"it has no column for the label '{lacking[0]}'")
            return columns
        columns = [key for key in first.fields if not _IDENTIFIER.fullmatch(key) and is_mark(first.fields.peek(key))]
        seen: dict[str, Counter[bool]] = {key: Counter() for key in columns}
        is_used = set[str]()
        for record in self._records(file) if columns[1:] else ():
            for key in columns:
                seen[key][is_mark(cell := record.fields.peek(key))] += 1
                is_used.update([] if is_empty(cell) else [key])
        # A column with a few other cells is one too, so that those are reported and the label is not lost.
        columns = [key for key in columns if key in is_used and seen[key][True] >= 4 * seen[key][False]]
        if len(columns) > MAX_QUESTIONS:
            raise InputError(f"{file.name} has more than {MAX_QUESTIONS} columns of labels: keep fewer.")
        return columns if columns[1:] else []

    def _cells(self, record: Record) -> tuple[object, list[str], str]:
        """Returns the text, the labels and their column."""
        keys = [key for key in record.fields if not _pictures_of(record, key)]
        label = [key for key in keys if key in self._labels]
        if not label and not self._settings.label_column:
            others = [key for key in keys if key not in self._texts]
            has_input = len(keys) == 2 or len(keys) == 1 < len(record.fields)  # a text, or else a picture
            label = [key for key in others if has_input and len(others) == 1 and not _IDENTIFIER.fullmatch(key)]
        state = state_in(record, self._settings.text_column, label)
        column = _the_one(record, "label", label)
        return state, labels_in(record, record.fields[column], self._settings.label_separator), column


def state_in(record: Record, column: str | None, labels: Collection[str] = ()) -> object:
    """Returns the row's text. It is in `column`, in one with a usual name, or in the only one besides the `labels`."""
    keys = [key for key in record.fields if not _pictures_of(record, key)]
    has_pictures = len(keys) < len(record.fields)
    found = [key for key in keys if key in ((column_key(column),) if column else TEXT_COLUMNS)]
    if not found and not column and len(others := [key for key in keys if key not in labels]) == 1:
        found = [key for key in others if not _IDENTIFIER.fullmatch(key)]
    if has_pictures and not found and not column:
        return ""
    if not isinstance(state := record.fields[_the_one(record, "text", found)], dict | list):
        state = cell_text(state).replace("\r\n", "\n")
    if is_empty(state) and not has_pictures:
        raise record.error("its text is empty: fill it in or delete the row")
    return state


def _the_one(record: Record, role: str, found: list[str]) -> str:
    if len(found) != 1:
        problem = f"{' or '.join(found)} could each be the {role}" if found else f"there is no {role}"
        raise record.error(f"{problem} among its columns ({', '.join(record.fields)}): set data.{role}_column")
    return found[0]


def pictures_in(record: Record) -> dict[str, Asset]:
    found: dict[str, object] = {}
    for key in record.fields:
        if pictures := _pictures_of(record, key):
            record.fields.read.add(key)
            found |= pictures
    return parse_assets(found)


def _pictures_of(record: Record, key: str) -> Mapping[str, object]:
    """Returns the field's pictures by name. A column that only names files or URLs has none."""
    if key not in ("assets", *PICTURE_COLUMNS) or is_empty(value := record.fields.peek(key)):
        return {}
    if key == "assets":
        return _object(record, key) if "state" in record.fields else {}
    items = value if isinstance(value, list) else [value]
    is_inline = any(isinstance(item, str) and DATA_URL.match(item) for item in items)
    return {f"<{key} {number}>": item for number, item in enumerate(items, 1) if is_inline}


def request_in(record: Record) -> Request:
    """Returns the request of a row that has its own questions."""
    if not ((pictures := pictures_in(record)) or record.given("state")):
        raise record.error("it has no text: put that in `state`")
    state = record.fields.get("state")
    return Request("" if state is None else state, parse_questions(_object(record, "questions")), pictures)


def _yes_or_no(record: Record, questions: Mapping[str, Question], labels: list[str]) -> dict[str, dict[str, float]]:
    known, given = {name.casefold() for name in questions}, {label.casefold() for label in labels}
    if stray := [label for label in labels if label.casefold() not in known]:
        raise record.error(f"the label '{stray[0]}' is not one of the training rows' labels")
    return {name: {"true" if name.casefold() in given else "false": 1.0} for name in questions}


def _request_row(record: Record) -> DecisionRow:
    request, bodies = request_in(record), _object(record, "questions")
    questions = request.questions
    labels = {name: body["label"] for name, body in bodies.items() if body.get("label") is not None}
    for field in LABEL_FIELDS:
        if record.fields.get(field) is not None:
            labels |= _object(record, field)
    if stray := [name for name in labels if name not in questions]:
        raise record.error(f"it has a label for '{stray[0]}', which is not one of its questions")
    if not labels:
        raise record.error('it has no label: add "labels": {question id: answer}')
    record.dropped.update(f"questions.{name}, for want of a label" for name in questions if name not in labels)
    labelled = {name: question for name, question in questions.items() if name in labels}
    return {
        "input": replace(request, questions=labelled).to_json(),
        "targets": {name: _target(record, name, question, labels[name]) for name, question in labelled.items()},
    }


def _object(record: Record, field: str) -> dict[str, Any]:
    """Tables hold an object as JSON text, and Parquet fills the keys that a row lacks with null."""
    value = record.fields[field]
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise record.error(f"'{field}' must be an object with the question ids as its keys")
    return {key: item for key, item in value.items() if item is not None}


def _target(record: Record, name: str, question: Question, label: object) -> dict[str, float]:
    """Returns the probability of each option.

    `label` is an option, a truth value, a level, a distribution, or an answer as the protocol gives it.
    """
    given = label
    if isinstance(label, dict) and not set(label) <= set(question.criteria):
        label = next((label[key] for key in ("probabilities", "label", question.type) if key in label), label)
    if question.type == "noul" and isinstance(label, float) and 0 <= label <= 1:
        label = {"true": label, "false": 1 - label}
    if isinstance(label, list) and len(label) == len(question.criteria):
        label = dict(zip(("false", "true") if question.type == "noul" else question.criteria, label, strict=True))
    target = {}
    for key, weight in label.items() if isinstance(label, dict) else [(label, 1.0)]:
        if (option := _option(question, key)) is None:
            shown = ", ".join(list(question.criteria)[:8]) + (", ..." if len(question.criteria) > 8 else "")
            raise record.error(f"the label {key!r} is not an option of '{name}' ({shown})")
        target[option] = weight
    numbers = all(isinstance(w, int | float) and math.isfinite(w) and w >= 0 for w in target.values())
    if not numbers or abs(sum(target.values()) - 1) > 0.02:
        raise record.error(f"the probabilities of '{name}' must be numbers that add up to 1, not {given}")
    return {option: weight / sum(target.values()) for option, weight in target.items()}


def _option(question: Question, label: object) -> str | None:
    text = cell_text(int(label) if isinstance(label, float) and label.is_integer() else label)
    if question.type == "noul":
        return _SIDES.get(text.casefold())
    if text in question.criteria:
        return text
    matches = [
        option
        for option, description in question.criteria.items()
        if cell_text(description if question.type == "score" else option).casefold() == text.casefold()
    ]
    return matches[0] if len(matches) == 1 else None
