"""Writes rows in the format that a file's name asks for, one at a time."""

import csv
import datetime
import functools
import gzip
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import openpyxl
import pyarrow as pa
import pyarrow.parquet
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

from conf.errors import InputError
from train.data.files import DataFile
from train.data.tables import Shown

Row = dict[int, object]  # by the place of each column that the row has
Rows = Callable[[], Iterator[Row]]  # reads them from the start

FORMULA = re.compile(r"\s*(=|[-+@].*\w[(|!])", re.DOTALL)  # what a spreadsheet would run
SHEET_ROWS, SHEET_CHARACTERS = 1_048_575, 32_767
PARQUET_ROWS = 4096


_json = functools.partial(json.dumps, ensure_ascii=False, default=str)


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return (value or "").encode(errors="backslashreplace").decode()  # JSON may hold half of a character
    return _as_text(_json(value)) if isinstance(value, bool | dict | list) else str(value)


def _separated(separator: str, file: TextIO, header: Sequence[str], rows: Rows) -> None:
    """Puts an apostrophe before a formula, which is the only way that this format has to mark a text."""
    writer = csv.writer(file, delimiter=separator)
    for cells in itertools.chain([header], ([row.get(place) for place in range(len(header))] for row in rows())):
        writer.writerow([f"'{text}" if FORMULA.match(text[:256]) else text for text in map(_as_text, cells)])


def _objects(header: Sequence[str], rows: Rows) -> Iterator[str]:
    names = _distinct(header)
    return (_json({names[place]: value for place, value in row.items()}) for row in rows())


def _json_lines(file: TextIO, header: Sequence[str], rows: Rows) -> None:
    file.writelines(f"{line}\n" for line in _objects(header, rows))


def _json_array(file: TextIO, header: Sequence[str], rows: Rows) -> None:
    file.write("[")
    file.writelines(f"{',' * (index > 0)}\n{line}" for index, line in enumerate(_objects(header, rows)))
    file.write("\n]\n")


def _distinct(header: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for place, name in enumerate(header, 1):
        while name in names:
            name += f"_{place}"
        names[name] = None
    return list(names)


def _workbook(path: Path, header: Sequence[str], rows: Rows) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: object) -> object:
        value = value.value if isinstance(value, Shown) else value
        is_exact = isinstance(value, int | float) and math.isfinite(value) and abs(value) < 10**15
        if value is None or is_exact or (isinstance(value, datetime.date) and not getattr(value, "tzinfo", None)):
            return value
        if len(text := _as_text(value)) > SHEET_CHARACTERS:
            raise InputError(f"A workbook's cell holds {SHEET_CHARACTERS:,} characters, and one has more: write CSV.")
        # A control character is escaped as the format prescribes.
        written = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
        written.data_type = "s"  # or a text that begins with = would be a formula
        return written

    for cells in itertools.chain([header], ([row.get(place) for place in range(len(header))] for row in rows())):
        sheet.append(list(map(cell, cells)))
    book.save(path)


def _parquet(path: Path, header: Sequence[str], rows: Rows) -> None:
    """Reads the rows twice: first for each column's type. A column of mixed types becomes text."""
    types: list[pa.DataType | None] = [pa.null()] * len(header)
    for columns in _columns(rows(), len(header)):
        types = [
            None if known is None else _widened(known, values) for known, values in zip(types, columns, strict=True)
        ]
    schema = pa.schema(zip(_distinct(header), (pa.string() if own is None else own for own in types), strict=True))
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for columns in _columns(rows(), len(header)):
            typed = (
                [None if x is None else _as_text(x) for x in values] if own is None else values
                for own, values in zip(types, columns, strict=True)
            )
            writer.write_batch(pa.record_batch(list(typed), schema=schema))


def _columns(rows: Iterable[Row], width: int) -> Iterator[list[list[object]]]:
    rest = iter(rows)
    while chunk := list(itertools.islice(rest, PARQUET_ROWS)):
        yield [[row.get(place) for row in chunk] for place in range(width)]


def _widened(known: pa.DataType, values: list[object]) -> pa.DataType | None:
    try:
        schemas = [pa.schema([("", own)]) for own in (known, pa.array(values).type)]
        found = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return None if "struct<>" in str(found) else found  # Parquet cannot hold an empty object


_TEXTS: dict[str, Callable[[TextIO, Sequence[str], Rows], None]] = {
    ".csv": functools.partial(_separated, ","),
    ".tsv": functools.partial(_separated, "\t"),
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_array,
}
_BINARIES = {".xlsx": _workbook, ".parquet": _parquet}


def check_output(out: Path, rows: int = 0) -> None:
    if out.exists():
        raise InputError(f"{out} already exists: name a new file.")
    if (suffix := out.suffix.lower()) not in _BINARIES and DataFile(str(out), out).format not in _TEXTS:
        raise InputError(f"{out} has no known format: end its name with one of {', '.join(_TEXTS | _BINARIES)}.")
    if suffix == ".xlsx" and rows > SHEET_ROWS:
        raise InputError(f"A workbook holds {SHEET_ROWS:,} rows, and there are {rows:,}: write CSV or Parquet.")


def write(out: Path, header: Sequence[str], rows: Rows) -> None:
    """Makes `out` appear whole, or not at all."""
    partial = out.with_name(f".{out.name}.writing")
    try:
        if binary := _BINARIES.get(out.suffix.lower()):
            binary(partial, header, rows)
        else:
            opener = gzip.open if out.suffix.lower() == ".gz" else open
            with opener(partial, "wt", encoding="utf-8", errors="backslashreplace", newline="") as file:
                _TEXTS[DataFile(str(out), out).format](file, header, rows)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
