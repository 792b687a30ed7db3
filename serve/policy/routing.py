"""Which submission answers a request. Pure: the gateway feeds it the registry's rows."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

from conf.schema import RolloutSettings
from registry.submission import Status, Submission

DEFAULT_ALIAS = "jev-latest"


def first_ramp(rollout: RolloutSettings) -> float:
    """Returns a new submission's weight beside an incumbent's 1. A replacement starts below 1, which completes it."""
    return min(2.0**-rollout.steps, 0.5 if rollout.replace else 1)


def are_twins(one: Submission, other: Submission) -> bool:
    """Returns whether they are the two precisions of one model."""
    return one.model == other.model and one.precision != other.precision


def incumbents(candidate: Submission, deployed: Sequence[Submission]) -> list[Submission]:
    """Returns the submissions of its name that were deployed before it: its own precision first, then the oldest.

    A twin that went through the pipeline beside it is none.
    """

    def was_there(other: Submission) -> bool:
        if candidate.status == Status.DEPLOYED:
            return other.changed_at < candidate.changed_at
        came_along = are_twins(candidate, other) and other.changed_at >= candidate.created_at
        return not (candidate.status == Status.PENDING and came_along)

    others = [s for s in deployed if s.name == candidate.name and s.id != candidate.id and was_there(s)]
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
