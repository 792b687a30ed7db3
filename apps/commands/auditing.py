"""`seatrial audit`. It needs neither torch nor a cluster."""

from dataclasses import asdict

from apps.result import Result
from conf.load import load
from train.run import audit as auditor
from train.run.folder import RunFolder

SHOWN = 20


def audit(location: str, profile: str | None) -> Result:
    found = auditor.audit(RunFolder(location), load(profile) if profile else None)
    data = {"status": "failed" if found.problems else "passed"} | asdict(found)
    if found.problems:
        more = [f"... and {len(found.problems) - SHOWN} more."] if found.problems[SHOWN:] else []
        return Result(data, ["The audit failed.", *found.problems[:SHOWN], *more], 1)
    redone = f" {len(found.redone_steps)} steps were made again after a crash." if found.redone_steps else ""
    return Result(data, [f"The audit passed: {found.steps} steps in {found.attempts} attempt(s).{redone}"])
