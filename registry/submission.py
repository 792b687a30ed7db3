"""A submission, and the statuses that it may pass through."""

import hashlib
import json
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cached_property
from typing import Any

from conf.load import restore
from conf.schema import Settings

REPLICA_SETTINGS = "engine.", "serve.replicas", "serve.gpus"


class Status(StrEnum):
    PENDING = "pending"
    DEPLOYED = "deployed"
    INACTIVE = "inactive"
    FAILED = "failed"
    TORNDOWN = "torndown"


NEXT: dict[Status, set[Status]] = {
    Status.PENDING: {Status.DEPLOYED, Status.INACTIVE, Status.FAILED},
    Status.DEPLOYED: {Status.INACTIVE, Status.TORNDOWN},
    Status.INACTIVE: {Status.DEPLOYED, Status.TORNDOWN},
    Status.FAILED: {Status.TORNDOWN},
    Status.TORNDOWN: set(),
}


@dataclass(frozen=True)
class Submission:
    id: str
    name: str
    precision: str
    kind: str | None  # unknown until the model has been opened
    status: Status
    reason: str
    flag: str | None  # why it would have been taken out of service, had a rule not spared it
    model: str  # what was submitted
    confined: bool  # it came over HTTP, and may only name the allowed folders
    stored_settings: dict[str, Any]
    artifact_hash: str | None  # of the stored folder's manifest, which holds the hashes of the rest
    figures: dict[str, Any]  # size_bytes, fidelity, quality, and the last stress check
    ramp: float  # its weight in a rollout; 1 once that is over
    strikes: int  # failed checks in a row
    attempts: int  # starts of its pipeline
    created_at: float
    changed_at: float  # of the status
    checked_at: float | None

    @cached_property
    def settings(self) -> Settings:
        return restore(self.stored_settings)

    @property
    def shares_base(self) -> bool:
        return "shared_base" in self.figures

    @cached_property
    def application(self) -> str:
        """Names its replicas. Those on one base share them, if they ask for the same engine and the same number."""
        if not self.shares_base:
            return self.id
        asked = [value for key, value in sorted(self.stored_settings.items()) if key.startswith(REPLICA_SETTINGS)]
        return f"base-{hashlib.sha256(json.dumps([self.figures['shared_base'], asked]).encode()).hexdigest()[:12]}"

    def to_json(self) -> dict[str, Any]:
        hidden = "stored_settings", "confined", "figures"
        shown = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in hidden}
        slo = {key.removeprefix("slo."): v for key, v in self.stored_settings.items() if key.startswith("slo.")}
        return shown | self.figures | {"slo": slo, "application": self.application}
