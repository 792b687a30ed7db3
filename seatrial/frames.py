"""Takes data in memory: a data frame of pandas or Polars, an Arrow table, or a list of dictionaries."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from seatrial.errors import InputError
from seatrial.process import Location

if TYPE_CHECKING:
    import pyarrow


class Frame(Protocol):
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Data = Location | Frame | Sequence[Mapping[str, object]]


def as_table(frame: object) -> "pyarrow.Table":
    import pyarrow

    try:
        table = pyarrow.table(frame)
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"The data is no table with one type in each column: {error}") from None
    return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])


@contextlib.contextmanager
def as_file(data: Data) -> Iterator[str]:
    if isinstance(data, str | os.PathLike):
        yield os.fspath(data)
        return
    with tempfile.TemporaryDirectory(prefix="seatrial-") as folder:
        if isinstance(data, Sequence):
            path = Path(folder, "rows.jsonl")
            path.write_text("".join(json.dumps(row, default=str) + "\n" for row in data))
        else:
            import pyarrow.parquet

            pyarrow.parquet.write_table(as_table(data), path := Path(folder, "data-frame.parquet"))
        yield str(path)
