"""Finds the training runs of a home and sums each up, from its JSON files alone."""

import contextlib
import functools
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.load import flatten, load, walk
from conf.migrations import current_key
from conf.schema import Settings, StoredSettings

PLAN, RESULT, ERROR, METRICS = "run.json", "result.json", "error.json", "metrics.jsonl"
ELSEWHERE = ".elsewhere"  # holds a note of each run whose `out` lies outside the home
SPLITS = "train", "validation", "test"
CURVES, CURVE_POINTS = ("loss", "reward"), 200  # and each validation figure
FIXED = {key for key, rules, _ in walk(Settings()) if rules.fixed_for_run}
_SHOWN_APART = {"recipe", *(f"data.{split}" for split in SPLITS)}


@dataclass(frozen=True)
class Summary:
    name: str
    run: str
    recipe: str | None
    status: str  # finished, unfinished, failed or damaged
    changed_at: float
    data: dict[str, dict[str, object]]  # for each split, its `place`, `rows` and `files`
    changed: StoredSettings  # the training settings that differ from the recipe's
    metrics: dict[str, float]
    split: str | None  # that the metrics are of
    size_bytes: int


def note(home: Path, run: Path) -> None:
    """Makes a run known that lies elsewhere."""
    if run.parent != home / "runs":
        with contextlib.suppress(OSError):  # the run itself needs no home
            (notes := home / "runs" / ELSEWHERE).mkdir(parents=True, exist_ok=True)
            (notes / hashlib.sha256(bytes(run)).hexdigest()[:20]).write_bytes(bytes(run))


def folders(home: Path) -> list[Path]:
    """Returns the newest first."""
    noted = (Path(os.fsdecode(path.read_bytes())) for path in (home / "runs" / ELSEWHERE).glob("*"))
    times = {}
    for folder in (*(home / "runs").glob("[!.]*"), *noted):
        with contextlib.suppress(OSError):
            times[folder] = (folder / PLAN).stat().st_mtime
    return sorted(times, key=lambda folder: -times[folder])


def named(home: Path, name: str) -> Path:
    """Takes a run's folder or that of its model, its name, or a part of the name that only one run has."""
    for folder in (given := Path(name).expanduser().absolute(), given.parent if given.name == "model" else given):
        if (folder / PLAN).is_file():
            return folder
    known = folders(home)
    found = [folder for folder in known if folder.name == name] or [folder for folder in known if name in folder.name]
    if len(found) != 1:
        problem = f"{len(found)} runs have {name!r} in their names" if found else f"There is no run {name!r}"
        raise InputError(f"{problem}: `seatrial runs` lists them.")
    return found[0]


def summaries(found: Iterable[Path]) -> Iterator[Summary]:
    for folder in found:
        with contextlib.suppress(FileNotFoundError):  # it was removed meanwhile
            yield summary(folder)


def summary(folder: Path) -> Summary:
    changed_at, size = (folder / PLAN).stat().st_mtime, size_of(folder)
    try:
        plan, figures = json.loads((folder / PLAN).read_bytes()), _final_metrics(folder)
        settings = plan["settings"]
        data = {
            split: {"place": settings[f"data.{split}"], "rows": staged["rows"], "files": staged.get("files", {})}
            for split, staged in plan["data"].items()
        }
        changed = plan["changed"] if "changed" in plan else changes(settings)
    except (ValueError, KeyError, TypeError, AttributeError):
        return Summary(folder.name, str(folder), None, "damaged", changed_at, {}, {}, {}, None, size)
    status = "finished" if figures else "failed" if (folder / ERROR).exists() else "unfinished"
    metrics = {name: value for name, value in figures.items() if isinstance(value, int | float)}
    return Summary(
        folder.name,
        str(folder),
        settings["recipe"],
        status,
        changed_at,
        data,
        changed,
        metrics,
        figures.get("split"),
        size,
    )


def _final_metrics(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / RESULT).read_bytes())["metrics"]
    except FileNotFoundError:
        return {}


def training_settings(stored: StoredSettings) -> StoredSettings:
    """Returns those that decide the trained weights. They hold no address of a webhook, which may be a secret."""
    return {key: value for old, value in stored.items() if (key := current_key(old)) in FIXED}


def changes(stored: StoredSettings) -> StoredSettings:
    usual = _defaults(str(stored["recipe"]))
    return {key: x for key, x in training_settings(stored).items() if key not in _SHOWN_APART and x != usual[key]}


@functools.cache
def _defaults(recipe: str) -> StoredSettings:
    try:
        return flatten(load(recipe))
    except InputError:  # its plug-in is no longer installed
        return flatten(Settings())


def size_of(folder: Path | str) -> int:
    """Follows no link."""
    total = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            total += size_of(entry.path) if is_folder else entry.stat(follow_symlinks=False).st_size
    return total


def curves(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """Returns each curve in at most CURVE_POINTS points, each the mean of its steps."""
    points, thinned = defaultdict[str, list[tuple[int, float]]](list), {}
    with contextlib.suppress(FileNotFoundError, ValueError), (folder / METRICS).open("rb") as lines:
        for row in map(json.loads, lines):
            for name in (name for name in row if name in CURVES or name.startswith("validation_")):
                points[name].append((row["global_step"], row[name]))
    for name, curve in points.items():
        size = math.ceil(len(curve) / CURVE_POINTS)
        parts = (curve[start : start + size] for start in range(0, len(curve), size))
        thinned[name] = [(part[-1][0], sum(value for _, value in part) / len(part)) for part in parts]
    return thinned
