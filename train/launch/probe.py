"""Will this train here, and in what memory and time? A few real steps on the longest rows."""

import logging
import statistics
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import numpy as np

from conf.errors import CheckError, InputError
from conf.home import home
from conf.load import flatten
from conf.schema import Settings, StoredSettings
from modeling.backends import machine
from modeling.backends.placement import Placer
from train.data.staging import Row, Rows
from train.launch.sizing import sized_for
from train.launch.trainer import fit, train
from train.loop.checkpoint import last_tensors
from train.run import folder as files
from train.run.folder import RunFolder
from train.run.plan import Plan, make_plan, open_run
from train.run.records import Hashes, MetricsRow

log = logging.getLogger("seatrial")

STEPS = 3
REPORT = "probe.json"


class Phase(TypedDict, total=False):
    steps: list[MetricsRow]
    hashes: dict[str, Hashes]
    head_drift: float | None
    reload_difference: float | None


class Estimate(TypedDict):
    steps: int
    seconds: float
    seconds_at_most: float


class ProbeReport(TypedDict, total=False):
    """It is filled as the probe goes, so a failed probe has all that was known by then."""

    status: str
    error: str
    report: str  # where it is saved
    versions: dict[str, str]
    settings: StoredSettings
    base_revision: str | None
    data_hash: str
    row_ids: list[int]
    device: str | None
    phases: dict[str, Phase]
    resume_difference: float
    estimate: Estimate


def probe(settings: Settings, cluster: Callable[[], AbstractContextManager[object]], placer: Placer) -> ProbeReport:
    """Returns the report, which is also written when the probe fails. Bad input is raised after that."""
    out = RunFolder(settings.out or str(home() / "probes" / (settings.name or settings.recipe)))
    report: ProbeReport = {"status": "failed", "report": str(out / REPORT), "versions": machine.versions()}
    report["settings"] = flatten(settings)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            plan = make_plan(settings, Path(scratch))
            with cluster(), out.new_folder("probe-runs"):
                plan = sized_for(plan, plan.splits(Path(scratch))["train"], placer)
                _probe(plan, Path(scratch), f"{out.location}/probe-runs", report, placer)
        report["status"] = "passed"
    except Exception as error:
        report["error"] = str(error) if isinstance(error, CheckError | InputError) else repr(error)
        if not isinstance(error, CheckError):
            raise
    finally:
        out.write(REPORT, report)
    return report


def _probe(full: Plan, staged: Path, location: str, report: ProbeReport, placer: Placer) -> None:
    rows = full.splits(staged)["train"]
    tokens = rows.column("tokens")
    longest = rows.select(np.argsort(-tokens, kind="stable")[: full.settings.train.batch_size])
    report |= {
        "settings": flatten(full.settings),
        "base_revision": full.settings.model.revision,
        "data_hash": full.data["train"].hash,
        "row_ids": longest.column("line").tolist(),
        "phases": {},
    }
    plan = _short_plan(full, longest, folder := staged / "longest")

    def start(name: str, groups: tuple[str, ...]) -> RunFolder:
        log.info(f"probe: {name}")
        open_run(run := RunFolder(f"{location}/{name}"), replace(plan, groups=groups), folder)
        return run

    phases = {group: plan.groups[: index + 1] for index, group in enumerate(plan.groups)}  # head, then all
    for name, groups in phases.items():
        straight, phase = start(name, groups), report["phases"].setdefault(name, {})
        try:
            result = train(straight, placer)
        finally:
            phase["steps"] = straight.read_log(files.METRICS)
            report["device"] = next((record["device"] for record in straight.read_log(files.WORKERS)), None)
        phase |= {
            "hashes": result.hashes,
            "head_drift": result.head_drift,
            "reload_difference": result.reload_difference,
        }
        if still := [group for group in groups if result.hashes[group]["before"] == result.hashes[group]["after"]]:
            raise CheckError(f"After {STEPS} steps the parameters of '{still[0]}' are as they began.")

    fit(resumed := start("resumed", plan.groups), placer, pause_at=STEPS - 1)
    train(resumed, placer)
    report["resume_difference"] = difference = _largest_difference(straight, resumed)
    if not difference <= result.repeat_tolerance:
        raise CheckError(f"{STEPS} steps straight and {STEPS - 1} + 1 on fresh workers differ by {difference:.2g}.")

    # The first step pays for start-up. An ordinary batch has fewer tokens than the longest rows.
    warm = phase["steps"][1:]
    seconds, probed = (statistics.fmean(step[key] for step in warm) for key in ("seconds", "tokens"))
    share = max(tokens.mean() / longest.column("tokens").mean(), 1 / probed)
    report["estimate"] = {
        "steps": full.steps,
        "seconds": full.steps * seconds * float(share),
        "seconds_at_most": full.steps * seconds,
    }


def _short_plan(full: Plan, longest: Rows[Row], folder: Path) -> Plan:
    train = replace(
        full.settings.train, steps=STEPS, warmup=0, delay=0, head_warmup=None, head_delay=0, patience=0, report_to=None
    )
    settings = replace(full.settings, train=train)
    folder.mkdir()
    parts = {"train": longest, "validation": longest.select(range(min(4, len(longest))))}
    for split, rows in parts.items():
        rows.write(folder / f"{split}.arrow")
    return Plan(settings, {s: replace(full.data["train"], rows=len(rows)) for s, rows in parts.items()}, full.groups)


def _largest_difference(*runs: RunFolder) -> float:
    """Returns the largest difference between two runs' last checkpoints, in parameters and optimizer alike."""
    first, second = map(last_tensors, runs)
    return max((tensor - second[name]).abs().max().item() for name, tensor in first.items() if tensor.numel())
