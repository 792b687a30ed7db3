"""`seatrial runs` and `seatrial prune`. They need no cluster and load no model."""

import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from apps.result import LISTED, Result, age, mebibytes, table
from conf.home import home
from registry import runs
from registry.runs import Summary

log = logging.getLogger("seatrial")

HEADLINES = "accuracy", "reward", "kl", "nll", "loss"  # a list shows the first of these that a run has


def _data(run: Summary) -> str | None:
    train = run.data.get("train")
    return f"{Path(str(train['place'])).name.partition('?')[0]} ({train['rows']:,} rows)" if train else None


def _brief(value: object) -> str:
    return text if len(text := str(value)) <= 40 else f"...{text[-37:]}"


def list_runs(everything: bool) -> Result:
    found = list(runs.summaries(runs.folders(home())))

    def row(run: Summary) -> list[object]:
        figure = next((f"{name} {run.metrics[name]:.3f}" for name in HEADLINES if name in run.metrics), None)
        changed = " ".join(f"{key}={_brief(value)}" for key, value in run.changed.items()) or None
        return [run.name, run.status, age(run.changed_at), _data(run), changed, figure, mebibytes(run.size_bytes)]

    shown = found if everything else found[:LISTED]
    listed = table(["run", "status", "age", "data", "changed settings", "figure", "size"], map(row, shown))
    summary = f"{len(found):,} runs take {mebibytes(sum(run.size_bytes for run in found))}."
    more = [f"{len(found) - len(shown):,} older ones are not shown: add --all."] if len(shown) < len(found) else []
    return Result({"runs": list(map(vars, found))}, [listed, summary, *more] if found else ["There is no run yet."])


def compare(names: Sequence[str]) -> Result:
    """Shows the figures of each run, and the settings in which they differ."""
    found = [runs.summary(runs.named(home(), name)) for name in names]
    settings = [
        runs.training_settings(json.loads(Path(run.run, runs.PLAN).read_bytes())["settings"]) if run.recipe else {}
        for run in found
    ]
    keys = dict.fromkeys(key for one in settings for key in one)
    differences = {key: values for key in keys if len(set(map(str, values := [x.get(key) for x in settings]))) > 1}
    rows: list[list[object]] = [["status", *(run.status for run in found)]]
    for split in dict.fromkeys(split for run in found for split in run.data):
        rows.append([f"{split} rows", *(run.data.get(split, {}).get("rows") for run in found)])
    shown = differences if found[1:] else {key: [value] for key, value in found[0].changed.items()}
    rows += [[key, *(None if x is None else _brief(x) for x in values)] for key, values in shown.items()]
    rows.append(["figures are on", *(run.split for run in found)])
    for name in dict.fromkeys(name for run in found for name in run.metrics):
        rows.append([name, *(run.metrics.get(name) for run in found)])
    rows.append(["size", *(mebibytes(run.size_bytes) for run in found)])
    data = {"runs": list(map(vars, found)), "differences": differences}
    return Result(data, [table(["", *(run.name for run in found)], rows)])


def prune(names: Sequence[str], is_agreed: bool) -> Result:
    from registry.stores import Stores
    from train.run import pruning

    registry, only = Stores.from_environment().registry(), [runs.named(home(), name) for name in names]
    planned = pruning.removals(home(), registry.find(pruning.NEEDED_BY), only)
    size = sum(removal.size_bytes for removal in planned)
    data = {"runs": list(map(vars, planned)), "size_bytes": size, "removed": False}
    if not planned:
        return Result(data, ["There is nothing to remove."])
    for removal in planned:
        what = removal.name if removal.part == "run" else f"the {removal.part} of {removal.name}"
        log.info(f"To remove: {what}, {mebibytes(removal.size_bytes)}.")
    if not (is_agreed or (sys.stdin.isatty() and typer.confirm("Remove these for good?", err=True))):
        return Result(data, [f"Nothing was removed. With --yes, this frees {mebibytes(size)}."])
    still = set(pruning.removals(home(), registry.find(pruning.NEEDED_BY), only))  # the answer may have taken a while
    pruning.remove_leftovers(home())
    for removal in (removed := [removal for removal in planned if removal in still]):
        pruning.remove(removal)
    size = sum(removal.size_bytes for removal in removed)
    return Result(
        {"runs": list(map(vars, removed)), "size_bytes": size, "removed": True}, [f"Freed {mebibytes(size)}."]
    )
