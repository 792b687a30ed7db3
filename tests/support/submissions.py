"""Submissions for the pure policy, which needs no registry."""

import functools

from conf.load import load
from registry.store import stored_form
from registry.submission import Status, Submission


@functools.cache
def _stored(overrides):
    return stored_form(load(None, overrides))


def submission(id, *overrides, **changes):
    fields = {"name": "m", "precision": "bf16", "kind": "decision", "status": Status.DEPLOYED, "reason": ""}
    fields |= {"flags": {}, "model": id, "confined": False, "artifact_hash": "", "ramp": 1.0, "is_paused": False}
    fields |= {"strikes": 0, "attempts": 1, "created_at": 0, "changed_at": 0, "checked_at": 0, "ramped_at": 0}
    fields |= {"figures": {"baseline_ms": {"p50": 50, "p95": 80}}}
    return Submission(id, **fields | {"stored_settings": _stored(overrides)} | changes)


def checked(verdict, started, ended):
    """The figures of a submission after one check."""
    return {"stress": {"verdict": verdict, "window": [started, ended], "percentiles_ms": {"p50": 50, "p95": 80}}}
