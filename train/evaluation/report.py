"""What an evaluation gives back: its figures, and tables of them to show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Evaluation:
    figures: Mapping[str, object]  # as `eval.json` holds them
    display: Sequence[str | Table]


def metrics_table(rows: Mapping[str, Mapping[str, float]]) -> Table:
    """Returns a table with a row for each name, and a column for each figure that any of them has."""
    keys = list(dict.fromkeys(key for figures in rows.values() for key in figures))
    return Table(["", *keys], [[name, *map(figures.get, keys)] for name, figures in rows.items()])


def curve_table(points: Sequence[Mapping[str, float]]) -> Table:
    """Returns every second point, which is enough to read."""
    return Table([key.replace("_", " ") for key in points[0]], [list(point.values()) for point in points[::2]])
