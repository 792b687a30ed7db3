"""Streams the records of a user's data, whatever its format. Each record knows which of its fields were read."""

import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from conf.errors import InputError
from train.data import tables
from train.data.files import JSON, Cells, Damaged, DataFile
from train.data.tables import column_key
from train.data.text import Found, json_rows

UNNAMED = "a column with no name"


class Fields(dict[str, object]):
    """Holds a row's values by `column_key`. A field counts as read once its value has been asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> object:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def peek(self, name: str) -> object:
        return super().get(name)


@dataclass(frozen=True)
class Record:
    file: str
    place: str = ""  # such as "line 3"; empty if the file is one record
    fields: Fields = field(default_factory=Fields)
    dropped: set[str] = field(default_factory=set)  # parts of fields that nothing reads; a reader adds to it
    fills_nulls: bool = False  # in its format, an object has a null for each key that only other rows have

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.file}, {self.place}: {problem}." if self.place else f"{self.file}: {problem}.")

    def given(self, *names: str) -> str | None:
        """Returns the first of these fields that is not empty. That does not count as reading it."""
        return next((name for name in names if not is_empty(self.fields.peek(name))), None)

    def unread(self) -> set[str]:
        return {name for name in self.fields.keys() - self.fields.read if self.given(name)} | self.dropped


def is_empty(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def read_records(file: DataFile, columns: Collection[str]) -> Iterator[Record]:
    """Yields the records of each shard. `columns` are the keys by which a table's header is recognised."""
    for record, cells in read_cells(file, columns):
        if isinstance(cells, Damaged):
            raise record.error(cells.problem)
        yield record


def read_cells(file: DataFile, columns: Collection[str]) -> Iterator[tuple[Record, Cells]]:
    """Yields each record with its cells as the file has them, a damaged row's too."""
    for shard in file.shards():
        if shard.format in (".xls", ".ods", ".zip", ".tar", ".bz2", ".xz", ".zst", ".arrow"):
            mend = "save or unpack it as CSV, JSON, .xlsx or Parquet"
            raise InputError(f"{shard.name} is a {shard.format} file: {mend}.")
        with shard.open() as data:
            for place, cells in _rows(shard, data, columns):
                yield record_of(shard, place, cells), cells


def record_of(file: DataFile, place: str, cells: Cells) -> Record:
    record = Record(file.name, place, fills_nulls=file.format == ".parquet")
    for name, value in cells:
        if not (key := column_key(name)):
            record.dropped.update([] if is_empty(value) else [UNNAMED])
            continue
        if key in record.fields and record.given(key):
            record.dropped.add(f"the first of two fields named {key}")
        record.fields[key] = value
    return record


def _rows(file: DataFile, data: IO[bytes], columns: Collection[str]) -> Found:
    if file.format == ".parquet":
        return _parquet(file, data)
    if file.format == ".xlsx":
        return tables.workbook(file, data, columns)
    text = io.TextIOWrapper(data, file.encoding, newline="")
    return json_rows(file, text) if file.format in JSON else tables.separated(file, text, columns)


def _parquet(file: DataFile, data: IO[bytes]) -> Found:
    try:
        batches = pyarrow.parquet.ParquetFile(data).iter_batches(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", list(row.items())
    except pyarrow.ArrowInvalid as error:
        raise InputError(f"{file.name} is not a Parquet file that can be read: {error}") from None
