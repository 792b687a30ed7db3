"""Which submission answers a request. Pure: the gateway feeds it the registry's rows."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

from conf.schema import RolloutSettings
from registry.submission import Status, Submission

DEFAULT_ALIAS = "jev-latest"


def ramp_after(rollout: RolloutSettings, seconds: float) -> float:
    """Returns a new submission's weight beside an incumbent's 1. It doubles with each step."""
    return 2.0 ** min(0, int(max(0, seconds) / rollout.step_s) - rollout.steps)


def first_ramp(rollout: RolloutSettings) -> float:
    """Returns the weight that a rollout starts at. A replacement starts below 1, since reaching 1 completes it."""
    return min(ramp_after(rollout, 0), 0.5 if rollout.replace else 1)


def incumbents(candidate: Submission, live: Sequence[Submission]) -> list[Submission]:
    """Returns the live submissions of its name that were there before it: its own precision first, then the oldest."""
    since = math.inf if candidate.status == Status.INACTIVE else candidate.changed_at
    others = [s for s in live if s.name == candidate.name and s.id != candidate.id and s.changed_at < since]
    return sorted(others, key=lambda s: (s.precision != candidate.precision, s.changed_at))


def replaced_by(candidate: Submission, live: Sequence[Submission]) -> list[Submission]:
    if candidate.ramp == 1 or not candidate.settings.rollout.replace:
        return []
    return [s for s in incumbents(candidate, live) if s.precision == candidate.precision]


class Routes:
    def __init__(self, submissions: Sequence[Submission], default: str | None) -> None:
        self.by_id = {s.id: s for s in submissions}
        self.live = [s for s in submissions if s.status == Status.DEPLOYED]
        self.by_name: dict[str, list[Submission]] = defaultdict(list)
        self.weights = {s.id: s.ramp for s in self.live}
        for submission in self.live:
            self.by_name[submission.name].append(submission)
            for old in replaced_by(submission, self.live):
                self.weights[old.id] *= 1 - submission.ramp
        self._default = default

    def name_for(self, model: str, kind: str) -> str:
        if model != DEFAULT_ALIAS or model in self.by_name:
            return model
        newest = max((s for s in self.live if s.kind == kind), key=lambda s: s.changed_at, default=None)
        return self._default or (newest.name if newest else model)

    def ranked(self, name: str, user: str) -> list[Submission]:
        """Returns the name's submissions in this user's order, by weighted rendezvous hashing.

        As one weight grows, users only ever move to that submission, and never between the others.
        """

        def distance(submission: Submission) -> float:
            digest = hashlib.blake2b(f"{submission.id}/{user}".encode(), digest_size=6).digest()
            return -math.log((int.from_bytes(digest) + 1) / 2**48) / self.weights[submission.id]

        return sorted(self.by_name.get(name, ()), key=distance)

    def share(self, submission: Submission) -> float:
        total = sum(self.weights[s.id] for s in self.by_name.get(submission.name, ()))
        return self.weights.get(submission.id, 0) / (total or 1)
