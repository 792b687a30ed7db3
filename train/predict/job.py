"""Labels a file: counts its rows, answers those that the journal lacks, and writes both side by side."""

import hashlib
import itertools
import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from conf.errors import InputError
from conf.load import flatten
from modeling.folder.manifest import sha256
from train.data.files import Cells, Damaged, DataFile
from train.data.records import Record, read_cells, record_of
from train.data.tables import column_key
from train.evaluation.base import evaluator_of
from train.evaluation.labelling import Labeller
from train.predict import output
from train.predict.journal import Journal, journal_for
from train.predict.worker import Job, Outcome, Question, Worker

log = logging.getLogger("seatrial")

ERROR, PREFIX = "error", "predicted_"  # the second goes before the name of a new column that the file has already
MAX_COLUMNS = 16_384
CHUNK_ROWS, CHUNK_CHARACTERS, CHUNK_S = (16, 4096), 1 << 24, 15  # a chunk grows while it takes less time than that
REPORTED_ROWS, LOG_EVERY_S = 5, 20
ANSWER_SETTINGS = "chat.", "decision.", "data.text_column", "data.encoding", "train.seed"

Answering = Callable[[Iterable[Question]], Iterator[list[Outcome]]]
Column = tuple[str, int]  # a name, and how many earlier cells of the row have it too


@dataclass(frozen=True)
class Report:
    out: str
    rows: int
    failed: int
    resumed_from: int
    columns: list[str]  # those that were added
    errors: list[str]  # of the first rows that failed


def predict(job: Job, file: DataFile, out: Path, answering: Answering) -> Report:
    labeller = evaluator_of(job.kind).labeller(job.source, job.settings)
    columns, total = _survey(file, labeller)
    output.check_output(out, total)
    out.parent.mkdir(parents=True, exist_ok=True)
    with journal_for(out, _identity(job, file)) as journal:
        if resumed_from := journal.rows:
            log.info(f"Going on after {resumed_from:,} rows.")
        if resumed_from < total:
            _fill(journal, answering(_questions(file, labeller, resumed_from)), total)
        return _write(file, labeller, columns, journal, out, resumed_from)


def here(job: Job, questions: Iterable[Question]) -> Iterator[list[Outcome]]:
    """Answers in this process. Large chunks share more prefixes, and small ones lose less to a kill."""
    worker, rest, size = Worker(job), iter(questions), CHUNK_ROWS[0]
    while chunk := list(_take(rest, size)):
        started = time.monotonic()
        yield worker(chunk)
        size = min(CHUNK_ROWS[1], 2 * size) if time.monotonic() - started < CHUNK_S else size


def _take(questions: Iterator[Question], most: int) -> Iterator[Question]:
    characters = 0
    for question in itertools.islice(questions, most):
        yield question
        if (characters := characters + len(str(question))) > CHUNK_CHARACTERS:
            return


def _keyed(cells: Cells) -> dict[Column, object]:
    seen, keyed = Counter[str](), {}
    for name, value in cells:
        keyed[name, seen[name]] = value
        seen[name] += 1
    return keyed


def _survey(file: DataFile, labeller: Labeller) -> tuple[dict[Column, int], int]:
    """Returns the place of each column, and the number of rows. A file in which no row asks anything is refused."""
    columns, total, first_fault, has_request = dict[Column, int](), 0, "", False
    for total, (record, cells) in enumerate(read_cells(file, labeller.columns), 1):
        for column in _keyed(cells):
            columns.setdefault(column, len(columns))
        if len(columns) > MAX_COLUMNS:
            raise record.error(f"with it, the file has more than {MAX_COLUMNS:,} different fields")
        if not has_request:
            question = _question(labeller, record, cells, total)
            has_request = not isinstance(question, str)
            first_fault = first_fault or f"{record.file}, {record.place}: {question}"
    if not has_request:
        raise InputError(first_fault or f"{file.name} gives no rows: it has none.")
    return columns, total


def question_of(labeller: Labeller, row: dict[str, object] | str, number: int) -> Question:
    """Returns what a row asks that comes from no file. A text alone stands in the column that the model reads."""
    cells: Cells = [(labeller.text_column, row)] if isinstance(row, str) else list(row.items())
    return _question(labeller, record_of(DataFile("The input", Path()), f"row {number}", cells), cells, number)


def _question(labeller: Labeller, record: Record, cells: Cells, number: int) -> Question:
    if isinstance(cells, Damaged):
        return f"{cells.problem}."
    try:
        json.dumps(body := labeller.request(record, number), ensure_ascii=False).encode()
        return body
    except (UnicodeError, TypeError):
        return "it holds a value that is no valid text."
    except InputError as error:
        return str(error).removeprefix(f"{record.file}, {record.place}: ")


def _questions(file: DataFile, labeller: Labeller, start: int) -> Iterator[Question]:
    rows = itertools.islice(enumerate(read_cells(file, labeller.columns), 1), start, None)
    return (_question(labeller, record, cells, number) for number, (record, cells) in rows)


def _identity(job: Job, file: DataFile) -> str:
    source = job.source
    model = source.manifest.files if source.manifest else [str(source.folder), source.base_revision]
    settings = {key: value for key, value in flatten(job.settings).items() if key.startswith(ANSWER_SETTINGS)}
    parts = model, settings, [sha256(shard.path) for shard in file.shards()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _fill(journal: Journal, chunks: Iterator[list[Outcome]], total: int) -> None:
    console, first, started, logged = Console(stderr=True), journal.rows, time.monotonic(), 0.0
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("predict", total=total, completed=first)
        for outcomes in chunks:
            journal.add(outcomes)
            bar.update(task, completed=journal.rows)
            if bar.disable and (journal.rows == total or time.monotonic() - logged > LOG_EVERY_S):
                logged = time.monotonic()
                left = timedelta(seconds=round((logged - started) * (total - journal.rows) / (journal.rows - first)))
                log.info(f"predict {journal.rows}/{total}: {left} left")


def _write(
    file: DataFile, labeller: Labeller, columns: dict[Column, int], journal: Journal, out: Path, resumed_from: int
) -> Report:
    names, failed, errors = dict[str, None](), 0, list[str]()
    for (record, _), outcome in zip(read_cells(file, labeller.columns), journal, strict=True):
        if not isinstance(outcome, str):
            names |= dict.fromkeys(outcome)
        elif (failed := failed + 1) <= REPORTED_ROWS:
            errors.append(str(record.error(outcome.rstrip("."))))
    taken, added = {column_key(name) for name, _ in columns}, list[str]()
    for name in [*names, *([ERROR] if failed else [])]:
        # A probability follows its answer to the new name.
        name = PREFIX + name if PREFIX + name.removesuffix("_probability") in added else name
        while column_key(name) in taken:
            name = PREFIX + name
        taken.add(column_key(name))
        added.append(name)
    places = {name: place for place, name in enumerate(names, len(columns))}

    def rows() -> Iterator[output.Row]:
        for (_, cells), outcome in zip(read_cells(file, labeller.columns), journal, strict=True):
            row = {columns[column]: value for column, value in _keyed(cells).items()}
            if isinstance(outcome, str):
                yield row | {len(columns) + len(names): outcome}
            else:
                yield row | {places[name]: value for name, value in outcome.items()}

    output.write(out, [*(name for name, _ in columns), *added], rows)
    return Report(str(out), journal.rows, failed, resumed_from, added, errors)
