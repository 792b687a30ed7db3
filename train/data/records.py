"""Streams the records of a CSV, JSON Lines or Parquet file, as people and their programs save them."""

import csv
import itertools
import json
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO
from urllib.parse import urlsplit

import fsspec
import pyarrow
import pyarrow.parquet

from conf.errors import InputError

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # rows; titles and notes may stand above it
MAX_LINE = 1 << 22  # characters
OPEN_QUOTE = 'a quote is left open: put the whole text in quotes, and write each " in it as ""'


@dataclass(frozen=True)
class DataFile:
    name: str  # as the user gave it
    path: Path


@dataclass(frozen=True)
class Record:
    file: str
    line: int  # the row's number in a Parquet file; 0 if the file is one record
    fields: dict[str, object]  # by `column_key`

    def error(self, problem: str) -> InputError:
        place = f"{self.file}, line {self.line}" if self.line else self.file
        return InputError(f"{place}: {problem}.")


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def check_exists(name: str) -> None:
    if "://" not in name and not Path(name).expanduser().exists():
        raise InputError(f"There is no file {name}.")


@contextmanager
def fetched(name: str) -> Iterator[DataFile]:
    """Yields a local file that can be read more than once."""
    check_exists(name)
    if "://" not in name:
        yield DataFile(name, Path(name).expanduser())
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"data{Path(urlsplit(name).path).suffix}"
        try:
            filesystem, remote = fsspec.url_to_fs(name)
            filesystem.get_file(remote, str(path))
        except Exception as error:  # each file system has its own
            raise InputError(f"{name} could not be fetched: {type(error).__name__}: {error}.") from None
        yield DataFile(name, path)


def read_records(file: DataFile, columns: Collection[str]) -> Iterator[Record]:
    """Yields the file's records. `columns` are the keys by which a table's header is recognised."""
    suffix = file.path.suffix.lower()
    if file.path.is_dir():
        raise InputError(f"{file.name} is a folder: name a file in it.")
    if suffix in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise InputError(f"{file.name} is a {suffix} file: save or unpack it as CSV, JSON Lines or Parquet.")
    if suffix == ".parquet":
        yield from _parquet(file)
        return
    try:
        with file.path.open(encoding="utf-8-sig", newline="") as text:
            is_json = suffix in (".jsonl", ".ndjson", ".json")
            yield from _json_lines(file, text) if is_json else _table(file, text, columns)
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not UTF-8: save it as UTF-8 ('CSV UTF-8' in Excel).") from None


def _lines(file: DataFile, text: TextIO) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise InputError(f"{file.name}, line {number}: it is longer than {MAX_LINE:,} characters.")
        yield line


def _json_lines(file: DataFile, text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(_lines(file, text), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            value = getattr(error, "msg", "nested too deeply")
        if not isinstance(value, dict):
            cause = f" ({value})" if isinstance(value, str) else ""
            raise Record(file.name, number, {}).error(f"not a JSON object{cause}: write one object on each line")
        yield Record(file.name, number, {column_key(key): item for key, item in value.items()})


def _parquet(file: DataFile) -> Iterator[Record]:
    try:
        batches = pyarrow.parquet.ParquetFile(file.path).iter_batches(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Record(file.name, number, {column_key(key): item for key, item in row.items()})
    except pyarrow.ArrowInvalid as error:
        raise InputError(f"{file.name} is not a Parquet file that can be read: {error}") from None


def _table(file: DataFile, text: TextIO, columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    separator, above = _find_header(file, text, columns)
    lines, raw = itertools.tee(_lines(file, text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    quoted, bare = r' *"((?:[^"]++|"")*+)" *', rf"([^{separator}\r\n]*+)"
    cell = rf'(?:{quoted}|(?! *"){bare})'
    closed = re.compile(rf"{cell}(?:[{separator}]{cell})*+[\r\n]*")
    as_typed = re.compile(rf"(?:{quoted}|{bare})(?:[{separator}]|[\r\n]*\Z)")
    try:
        header = [column_key(cell) for cell in next(itertools.islice(reader, above, None), [])]
        if twice := [key for key in columns if header.count(key) > 1]:
            raise InputError(f"{file.name} has two columns named '{twice[0]}': rename one.")
        line = reader.line_num + 1
        raw = itertools.islice(raw, reader.line_num, None)
        for cells in reader:
            spanned = list(itertools.islice(raw, reader.line_num + 1 - line))
            if not closed.fullmatch("".join(spanned)):
                if spanned[1:]:  # the rows after it have become its text
                    raise Record(file.name, line, {}).error(OPEN_QUOTE)
                # `csv` drops the quotes of a text such as: "Hello" she said
                cells = [inside.replace('""', '"') or typed for inside, typed in as_typed.findall(spanned[0])]
            record = Record(file.name, line, {key: cell for key, cell in itertools.zip_longest(header, cells) if key})
            line = reader.line_num + 1
            if any(cell.strip() for cell in cells[len(header) :]):
                raise record.error(f"it has more cells than the header: quote text that holds '{separator}'")
            if any(cell.strip() for cell in cells) and [column_key(cell) for cell in cells] != header:
                yield record
    except csv.Error as error:
        raise InputError(f"{file.name}, line {reader.line_num}: {error}; is a quote left open?") from None


def _find_header(file: DataFile, text: TextIO, columns: Collection[str]) -> tuple[str, int]:
    """Returns the separator, and the number of rows above the header: the first row with the most known names."""
    top = list(itertools.islice(_lines(file, text), HEADER_WITHIN))
    candidates = []
    for separator in SEPARATORS:
        rows = list(csv.reader((line[:65536] for line in top), delimiter=separator, skipinitialspace=True))
        for index, cells in enumerate(rows):
            keys = {column_key(cell) for cell in cells} - {""}
            rank = len(keys) > 1, min(2, len(keys & set(columns))), -index, len(keys)
            candidates.append((rank, separator, index))
    return max(candidates)[1:] if candidates else (",", 0)
