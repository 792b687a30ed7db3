"""A submission, and the statuses that it may pass through."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cached_property
from typing import TypedDict

from conf.load import flatten, restore
from conf.migrations import BEFORE_THE_KEY, current_key
from conf.schema import Settings, StoredSettings
from registry.figures import Figures

REPLICA_SETTINGS = (
    "engine.",
    "serve.replicas",
    "serve.gpus",
    "chat.cache_mb",
    "chat.prefill_tokens",
    "chat.draft_tokens",
)


class Status(StrEnum):
    PENDING = "pending"
    DEPLOYED = "deployed"
    INACTIVE = "inactive"
    FAILED = "failed"
    TORNDOWN = "torndown"


class Cause(StrEnum):
    """Names why a submission is flagged. Each cause is raised and cleared by itself."""

    DOWN = "down"  # no replica answers
    FAILING = "failing"  # its last few requests all failed
    OVERLOADED = "overloaded"  # live traffic fills its queue
    BUSY = "busy"  # it is past its SLO, by load or by a cause that others share
    ARTIFACTS = "artifacts"  # they could not be removed
    # For each of these it would have been removed, had `watch.keep_last` or `watch.dry_run` not spared it.
    BROKEN = "broken"
    CHECKS = "checks"
    ROLLOUT = "rollout"
    VOTES = "votes"
    REPLACED = "replaced"
    RETENTION = "retention"


NEXT: dict[Status, set[Status]] = {
    Status.PENDING: {Status.DEPLOYED, Status.INACTIVE, Status.FAILED},
    Status.DEPLOYED: {Status.INACTIVE, Status.TORNDOWN},
    Status.INACTIVE: {Status.DEPLOYED, Status.TORNDOWN},
    Status.FAILED: {Status.TORNDOWN},
    Status.TORNDOWN: set(),
}


@functools.lru_cache(maxsize=1024)
def _restored(stored: str) -> Settings:
    """Restores settings once. That takes tens of milliseconds, and each request of a first check reads a new row."""
    return restore(BEFORE_THE_KEY | json.loads(stored))


@dataclass(frozen=True)
class Event:
    """Holds one entry in a submission's history."""

    id: int
    submission: str
    time: float
    type: str  # status, stage, check, quality, rollout, shortcut or flag
    name: str  # which status, stage or verdict
    message: str
    seconds: float | None  # how long a stage took
    figures: Mapping[str, object]  # the evidence, which differs by type


class SubmissionUpdate(TypedDict, total=False):
    """Holds the fields of a submission that may change without its status."""

    kind: str
    reason: str
    stored_settings: StoredSettings
    artifact_hash: str
    figures: Figures
    ramp: float
    ramped_at: float
    is_paused: bool
    strikes: int
    attempts: int
    changed_at: float
    checked_at: float


@dataclass(frozen=True)
class Submission:
    id: str
    name: str
    precision: str
    kind: str | None  # unknown until the model has been opened
    status: Status
    reason: str
    flags: dict[str, str]  # what needs attention, by `Cause`
    model: str  # what was submitted
    confined: bool  # it came over HTTP, and may only name the allowed folders
    stored_settings: StoredSettings
    artifact_hash: str | None  # of the stored folder's manifest, which holds the hashes of the rest
    figures: Figures
    ramp: float  # its weight in a rollout; 1 once that is over
    ramped_at: float  # when its rollout's present step began
    is_paused: bool  # its rollout waits for `seatrial resume`
    strikes: int  # failed checks in a row
    attempts: int  # starts of its pipeline
    created_at: float
    changed_at: float  # of the status
    checked_at: float | None

    @cached_property
    def settings(self) -> Settings:
        return _restored(json.dumps(self.stored_settings))

    @property
    def flag(self) -> str | None:
        return " ".join(self.flags.values()) or None

    @property
    def is_canary(self) -> bool:
        return self.status == Status.DEPLOYED and self.ramp < 1

    @property
    def shares_base(self) -> bool:
        return "shared_base" in self.figures

    @cached_property
    def application(self) -> str:
        """Names its Serve application.

        Submissions on one base share them, if they ask for the same engine and the same number.
        """
        if not self.shares_base:
            return self.id
        wanted = [value for key, value in sorted(flatten(self.settings).items()) if key.startswith(REPLICA_SETTINGS)]
        identity = json.dumps([self.figures["shared_base"], wanted])
        return f"base-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"

    def to_json(self) -> dict[str, object]:
        hidden = "stored_settings", "confined", "figures"
        shown = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in hidden}
        stored = {current_key(key): value for key, value in self.stored_settings.items()}
        slo = {key.removeprefix("slo."): value for key, value in stored.items() if key.startswith("slo.")}
        return {**shown, **self.figures, "flag": self.flag, "slo": slo, "application": self.application}
