"""What a command gives back: an object for programs, text for people, and an exit status."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

PIPE_WIDTH = 200  # columns; a log file has no edge to wrap at


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]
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


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in header:
        shown.add_column(title, overflow="fold")
    for row in rows:
        shown.add_row(
            *(
                "-" if x is None else f"{x:.3{'g' if 0 < x < 0.01 else 'f'}}" if isinstance(x, float) else str(x)
                for x in row
            )
        )
    return shown


def quality_table(rows: dict[str, dict[str, Any]]) -> Table:
    found = (key for figures in rows.values() for key, value in figures.items() if isinstance(value, int | float))
    keys = list(dict.fromkeys(found))
    return table(["", *keys], ([name, *map(figures.get, keys)] for name, figures in rows.items()))


def mebibytes(size: float | None) -> str | None:
    return None if size is None else f"{size / 2**20:,.0f} MiB"


def milliseconds(figures: dict[str, Any], key: str) -> str | None:
    return f"{figures[key]:.0f}" if key in figures else None
