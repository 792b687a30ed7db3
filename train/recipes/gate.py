"""Turns staged rows into what a model folder keeps for the quality gate."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from conf.schema import Settings
from modeling.folder import gate_rows
from modeling.folder.gate_rows import GateRow, Labelled
from modeling.folder.source import Source
from train.data.staging import Row, Rows, RowT

Label = Callable[[RowT, Settings], Labelled | None]


def labelled(rows: Rows[RowT], label: Label[RowT], settings: Settings) -> list[GateRow]:
    """Returns the rows with the lowest keys. That is a random sample, and much the same one in a file that grew."""
    keys = rows.column("key")
    chosen = np.sort(np.argsort(keys, kind="stable")[: gate_rows.MAX_ROWS])
    found = ((label(row, settings), int(key)) for row, key in zip(rows.read(chosen), keys[chosen], strict=True))
    return [GateRow(**row, key=key) for row, key in found if row]


def write(folder: Path, held_out: list[GateRow], trained: Rows[Row], base: Source) -> None:
    """Writes the rows, and the keys of all that the model was trained on, in this run or as its base."""
    earlier = base.folder / gate_rows.TRAINED_ON
    inherited = gate_rows.parse_keys(earlier.read_bytes() if earlier.exists() else None)
    gate_rows.write_keys(folder, np.concatenate([trained.column("key"), inherited]))
    if held_out:
        gate_rows.write_rows(folder, held_out)
