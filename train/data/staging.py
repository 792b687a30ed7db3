"""Checks every row once, before training, and stores it in an Arrow file that the workers map into memory."""

import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NotRequired, TypeVar

import numpy as np
import pyarrow as pa
from typing_extensions import ReadOnly, TypedDict

from conf.body import Body
from conf.errors import InputError
from modeling.folder.gate_rows import row_key
from modeling.kinds.base import Encoded
from modeling.kinds.request import TooLongError
from train.data.files import DataFile, fetched
from train.data.records import Record

log = logging.getLogger("seatrial")


class Row(TypedDict):
    """Holds a checked row of a user's file. Each reader has a subclass with the fields that its recipe needs."""

    input: ReadOnly[Body]  # a request that the model can answer
    position: NotRequired[int]  # in the chain of shuffled epochs; the loop sets it on a training row


class Entry(TypedDict):
    """Holds a row as the staged file holds it."""

    line: int
    tokens: int
    key: int
    row: str | bytes  # JSON


RowT = TypeVar("RowT", bound=Row)
Reader = Callable[[DataFile], Iterator[tuple[Record, RowT]]]
Measure = Callable[[RowT], int]  # counts a row's tokens, or raises InputError if the model cannot take it

CHUNK_ROWS = 64  # compressed together: rows repeat their questions, and a read unpacks a whole chunk
REPORTED_LINES = 5  # of the rows that are too long
REPORTED_FIELDS = 100  # of those that nothing reads
SCHEMA = pa.schema([("line", pa.int64()), ("tokens", pa.int64()), ("key", pa.uint64()), ("row", pa.string())])


@dataclass
class Staged:
    """Holds what a file held."""

    rows: int = 0
    hash: str = ""  # of the rows, so the same however the file was saved
    too_long: int = 0  # rows left out
    too_long_lines: list[int] = field(default_factory=list)  # the first few of them
    files: dict[str, str] = field(default_factory=dict)  # as `DataFile.hashes` gives them


def by_input(encode: Callable[[Body], Encoded]) -> Measure[Row]:
    """Returns the token count for rows whose request is all that the model reads."""
    return lambda row: encode(row["input"]).tokens


def stage(
    name: str,
    read: Reader[RowT],
    measure: Measure[RowT],
    target: Path,
    subject: Callable[[Body], object] = dict,
    encoding: str = "utf-8",
    unread: Counter[str] | None = None,
) -> Staged:
    """Writes the rows to `target`. Each row's key is the hash of the `subject` of its request.

    The fields that nothing reads are logged, and counted in `unread`.
    """
    staged, digest, fields = Staged(), hashlib.sha256(), Counter[str]() if unread is None else unread

    def checked(file: DataFile) -> Iterator[Entry]:
        previous = None
        for record, row in read(file):
            line = int(record.place.rpartition(" ")[2] or 0)
            if record is not previous:  # a record may give several rows
                fields.update(name for name in record.unread() if name in fields or len(fields) < REPORTED_FIELDS)
            previous = record
            try:
                text = json.dumps(row, ensure_ascii=False).encode()
                tokens = measure(row)
            except TooLongError:
                staged.too_long += 1
                if staged.too_long <= REPORTED_LINES:
                    staged.too_long_lines.append(line)
                continue
            except (InputError, UnicodeEncodeError) as error:
                raise record.error(str(error).rstrip(".")) from None
            staged.rows += 1
            digest.update(text)
            yield {"line": line, "tokens": tokens, "key": row_key(subject(row["input"])), "row": text}

    with fetched(name, encoding) as file:
        _write(checked(file), target)
        staged.files = file.hashes()
    if not staged.rows:
        cause = f"all {staged.too_long} are longer than the model takes" if staged.too_long else "it has none"
        raise InputError(f"{name} gives no rows: {cause}.")
    if fields:
        counts = (f"{field} ({count:,} {'row' if count == 1 else 'rows'})" for field, count in sorted(fields.items()))
        log.warning(f"{name}: these fields are not used: {', '.join(counts)}.")
    staged.hash = digest.hexdigest()
    return staged


def _write(entries: Iterator[Entry], path: Path) -> None:
    with pa.ipc.new_file(str(path), SCHEMA, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        while chunk := list(itertools.islice(entries, CHUNK_ROWS)):
            writer.write_batch(pa.RecordBatch.from_pylist(chunk, SCHEMA))


class Rows(Generic[RowT]):
    """Reads the rows of a staged file, or those at `indices`."""

    def __init__(self, path: Path, indices: np.ndarray | None = None) -> None:
        self._path, self._file = path, pa.ipc.open_file(pa.memory_map(str(path)))
        chunks = self._file.num_record_batches
        count = CHUNK_ROWS * (chunks - 1) + self._file.get_batch(chunks - 1).num_rows
        self._indices = np.arange(count) if indices is None else indices

    def __len__(self) -> int:
        return len(self._indices)

    def select(self, positions: Sequence[int] | np.ndarray) -> "Rows[RowT]":
        return Rows(self._path, self._indices[np.asarray(positions, dtype=np.int64)])

    def read(self, positions: Sequence[int] | np.ndarray) -> list[RowT]:
        return [json.loads(self._entry(position)["row"]) for position in positions]

    def batches(self, size: int) -> Iterator[list[RowT]]:
        return (self.read(range(start, min(start + size, len(self)))) for start in range(0, len(self), size))

    def write(self, path: Path) -> None:
        _write(map(self._entry, range(len(self))), path)

    def _entry(self, position: int) -> Entry:
        chunk, row = divmod(int(self._indices[position]), CHUNK_ROWS)
        return self._file.get_batch(chunk).slice(row, 1).to_pylist()[0]

    def column(self, name: str) -> np.ndarray:
        """Returns the `line`, `tokens` or `key` of each row. Rows with the same subject have the same key."""
        chunks = range(self._file.num_record_batches)
        return np.concatenate([np.array(self._file.get_batch(chunk)[name]) for chunk in chunks])[self._indices]
