"""Streams the lines of a text file, and the rows of JSON Lines or of a JSON array."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import TextIO

import ijson

from train.data.files import Cells, Damaged, DataFile

MAX_LINE = 1 << 22  # characters; it is also the limit of a row in an array
MAX_DEPTH = 64  # of a row in an array
CHUNK = 1 << 16  # characters

Found = Iterator[tuple[str, Cells]]  # each row with its place, such as "line 3"


def lines(file: DataFile, text: TextIO) -> Iterator[str]:
    _rewind(text)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise file.error(f"line {number}", f"it is longer than {MAX_LINE:,} characters")
        yield line


def _rewind(text: TextIO) -> None:
    """Goes to the start, and past any byte-order mark."""
    text.seek(0)
    if text.read(1) != "\ufeff":
        text.seek(0)


def json_rows(file: DataFile, text: TextIO) -> Found:
    _rewind(text)
    return _array(file, text) if text.read(CHUNK).lstrip().startswith("[") else _json_lines(file, text)


def _json_lines(file: DataFile, text: TextIO) -> Found:
    for number, line in enumerate(lines(file, text), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            value = getattr(error, "msg", "nested too deeply")
        if not isinstance(value, dict):
            cause = f" ({value})" if isinstance(value, str) else ""
            mend = "write one object on each line, or one array of objects"
            yield f"line {number}", Damaged([("unread", line.rstrip("\r\n"))], f"not a JSON object{cause}: {mend}")
        else:
            yield f"line {number}", list(value.items())


def _array(file: DataFile, text: TextIO) -> Found:
    """Holds one row at a time, and one chunk of the file."""
    _rewind(text)
    parser = ijson.basic_parse_coro(events := ijson.sendable_list())
    row, number, depth, size = ijson.ObjectBuilder(), 1, 0, 0
    while True:
        chunk, damage = text.read(CHUNK), None
        try:
            parser.send(chunk.encode()) if chunk else parser.close()
        except ijson.JSONError as error:  # the rows before it are counted first
            damage = str(error).splitlines()[0].rstrip(".")
        for event, value in events:
            before, depth = depth, depth + event.startswith("start_") - event.startswith("end_")
            if before == 1 and event not in ("start_map", "end_array"):
                raise file.error(f"row {number}", "not a JSON object: the array must hold one object for each row")
            if depth > MAX_DEPTH:
                raise file.error(f"row {number}", f"it is nested more than {MAX_DEPTH} levels deep")
            if before and depth:
                row.event(event, float(value) if isinstance(value, Decimal) else value)
            if (before, depth) == (2, 1):
                yield f"row {number}", list(row.value.items())
                row, number, size = ijson.ObjectBuilder(), number + 1, -len(chunk)
        events.clear()
        if damage:
            raise file.error(f"row {number}", f"the JSON array is damaged ({damage})")
        if (size := size + len(chunk)) > MAX_LINE:
            raise file.error(f"row {number}", f"it is longer than {MAX_LINE:,} characters")
        if not chunk:
            return
