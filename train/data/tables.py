"""Streams the rows of a table, from separated text or a workbook, as people and their programs save them."""

import csv
import datetime
import itertools
import operator
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO, TextIO

import openpyxl

from conf.errors import InputError
from train.data.files import Cells, Damaged, DataFile
from train.data.text import MAX_LINE, Found, lines

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # rows; titles and notes may stand above it
MAX_WORKBOOK = 1 << 30  # bytes, unpacked; its texts are all in memory at once
OPEN_QUOTE = 'a quote is left open: put the whole text in quotes, and write each " in it as ""'


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _rank(cells: Sequence[str], index: int, columns: Collection[str]) -> tuple[bool, int, int, int]:
    """Ranks a row as the header. That is the first row with the most known names."""
    keys = {column_key(cell) for cell in cells} - {""}
    known = min(2, len(keys & set(columns)))
    return known > 0, known * (len(keys) > 1) if known else len(keys) > 1, -index, len(keys)


def _header(file: DataFile, cells: Iterable[str], columns: Collection[str]) -> list[str]:
    keys = list(map(column_key, header := list(cells)))
    if twice := [key for key in columns if keys.count(key) > 1]:
        raise InputError(f"{file.name} has two columns named '{twice[0]}': rename one.")
    return header


def _is_row(cells: Sequence[str], header: list[str]) -> bool:
    """Returns False for an empty row, and for the header again, as files that were joined have it."""
    is_header = len(cells) == len(header) and all(map(operator.eq, map(column_key, cells), map(column_key, header)))
    return any(cell.strip() for cell in cells) and not is_header


def _named(cells: Sequence[str], header: list[str]) -> Cells:
    return [(key or "", cell) for key, cell in itertools.zip_longest(header, cells)]


def separated(file: DataFile, text: TextIO, columns: Collection[str]) -> Found:
    csv.field_size_limit(MAX_LINE)
    separator, above = _find_header(file, text, columns)
    parsed, raw = itertools.tee(lines(file, text))
    reader = csv.reader(parsed, delimiter=separator, skipinitialspace=True)
    quoted, bare = r' *"((?:[^"]++|"")*+)" *', rf"([^{separator}\r\n]*+)"
    cell = rf'(?:{quoted}|(?! *"){bare})'
    closed = re.compile(rf"{cell}(?:[{separator}]{cell})*+[\r\n]*")
    as_typed = re.compile(rf"(?:{quoted}|{bare})(?:[{separator}]|[\r\n]*\Z)")
    try:
        header = _header(file, next(itertools.islice(reader, above, None), []), columns)
        line = reader.line_num + 1
        raw = itertools.islice(raw, reader.line_num, None)
        for cells in reader:
            place, spanned = f"line {line}", list(itertools.islice(raw, reader.line_num + 1 - line))
            if not closed.fullmatch("".join(spanned)):
                if spanned[1:]:  # the rows after it have become its text
                    raise file.error(place, OPEN_QUOTE)
                # `csv` drops the quotes of a text such as: "Hello" she said
                cells = [inside.replace('""', '"') or typed for inside, typed in as_typed.findall(spanned[0])]
            line = reader.line_num + 1
            if any(cell.strip() for cell in cells[len(header) :]):
                whole = [*cells[: len(header) - 1], separator.join(cells[len(header) - 1 :])]
                problem = f"it has more cells than the header: quote text that holds '{separator}'"
                yield place, Damaged(_named(whole, header), problem)
            elif _is_row(cells, header):
                yield place, _named(cells, header)
    except csv.Error as error:
        raise InputError(f"{file.name}, line {reader.line_num}: {error}; is a quote left open?") from None


def _find_header(file: DataFile, text: TextIO, columns: Collection[str]) -> tuple[str, int]:
    """Returns the separator, and the number of rows above the header."""
    top = [line[:65536] for line in itertools.islice(lines(file, text), HEADER_WITHIN)]
    candidates = [
        (_rank(cells, index, columns), separator, index)
        for separator in SEPARATORS
        for index, cells in enumerate(csv.reader(top, delimiter=separator, skipinitialspace=True))
    ]
    return max(candidates)[1:] if candidates else (",", 0)


def workbook(file: DataFile, data: IO[bytes], columns: Collection[str]) -> Found:
    """Reads the one visible sheet whose header has the most known names."""
    try:
        if (size := sum(part.file_size for part in zipfile.ZipFile(data).infolist())) > MAX_WORKBOOK:
            limit = f"{size >> 20:,} MiB, and the limit is {MAX_WORKBOOK >> 20:,}"
            raise InputError(f"{file.name} unpacks to {limit}: save it as CSV.")
        book = openpyxl.load_workbook(data, read_only=True, data_only=True)
        ranks = {}
        for title in (sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"):
            top = enumerate(itertools.islice(_sheet_rows(book, title), HEADER_WITHIN))
            ranks[title] = max((_rank(cells, index, columns) for index, cells in top), default=(False, 0, 0, 0))
        best = max((rank[:2] for rank in ranks.values()), default=None)
        titles = [title for title, rank in ranks.items() if rank[:2] == best and rank[3]]
        if titles[1:]:
            raise InputError(f"{file.name} has rows in the sheets {' and '.join(titles)}: hide or delete all but one.")
        for title in titles:
            rows = itertools.islice(enumerate(_sheet_rows(book, title), 1), -ranks[title][2], None)
            header = _header(file, next(rows)[1], columns)
            yield from ((f"row {number}", _named(cells, header)) for number, cells in rows if _is_row(cells, header))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:  # SyntaxError is of its XML
        raise InputError(f"{file.name} is not a workbook that can be read ({error}): save it again as .xlsx.") from None


def _sheet_rows(book: openpyxl.Workbook, title: str) -> Iterator[list[str]]:
    book[title].reset_dimensions()  # some programs state too few rows
    return ([Shown(value) for value in row] for row in book[title].iter_rows(values_only=True))


class Shown(str):
    """Is a cell of a workbook as text. It also holds the number or date, for a workbook that is written from it."""

    value: object

    def __new__(cls, value: object) -> "Shown":
        shown = super().__new__(cls, _shown(value))
        shown.value = value
        return shown


def _shown(value: object) -> str:
    """Returns a cell as the text that it would be in a CSV file."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
