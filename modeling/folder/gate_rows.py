"""What a model folder keeps for the quality gate: labelled rows, and the hashes of the rows it was trained on."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from conf.body import Body

ROWS, TRAINED_ON = "gate.jsonl", "trained_on.bin"  # the second holds sorted keys, of 8 bytes each, little-endian
MAX_ROWS = 1000


class Labelled(TypedDict):
    input: Body
    measure: str  # one of its kind's `measures`
    label: Any  # as that measure reads it


class GateRow(Labelled):
    key: int  # the `row_key` of its subject


def row_key(subject: object) -> int:
    """Returns the hash by which a row is held out, and is recognised in another file."""
    return int.from_bytes(hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).digest()[:8])


def write_rows(folder: Path, rows: Iterable[GateRow]) -> None:
    (folder / ROWS).write_text("".join(json.dumps(row) + "\n" for row in rows))


def parse_rows(content: bytes | None) -> list[GateRow]:
    return [json.loads(line) for line in (content or b"").splitlines()]


def write_keys(folder: Path, keys: np.ndarray) -> None:
    np.unique(keys).astype("<u8").tofile(folder / TRAINED_ON)


def parse_keys(content: bytes | None) -> np.ndarray:
    return np.frombuffer(content or b"", "<u8")


def copy(folder: Path, to: Path) -> None:
    for name in (ROWS, TRAINED_ON):
        if (folder / name).exists():
            shutil.copyfile(folder / name, to / name)
