"""What a command gives back: an object for programs, text for people, and an exit status."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

LISTED = 100  # rows of a long table, without --all
PIPE_WIDTH = 200  # columns; a log file has no edge to wrap at


@dataclass(frozen=True)
class Result:
    data: Mapping[str, object]
    display: Sequence[str | Table]
    exit_status: int = 0

    @classmethod
    def failure(cls, message: str, exit_status: int) -> "Result":
        return cls({"status": "failed", "error": message}, [], exit_status)

    def show(self) -> None:
        terminal = Console().is_terminal
        console = Console(markup=False, highlight=False, emoji=False, width=None if terminal else PIPE_WIDTH)
        for part in self.display:
            console.print(part, soft_wrap=isinstance(part, str))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in header:
        shown.add_column(title, overflow="fold")
    for row in rows:
        shown.add_row(*map(_cell, row))
    return shown


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3g}" if 0 < value < 0.01 else f"{value:.3f}"
    return str(value)


def mebibytes(size: float | None) -> str | None:
    return None if size is None else f"{size / 2**20:,.0f} MiB"


def age(since: float) -> str:
    seconds = max(0, time.time() - since)
    unit, size = next((x for x in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= x[1]), ("s", 1))
    return f"{seconds // size:.0f} {unit}"


def milliseconds(figures: Mapping[str, float], key: str) -> str | None:
    return f"{figures[key]:.0f}" if key in figures else None
