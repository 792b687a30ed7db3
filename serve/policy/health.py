"""Whether a submission answers: from the fate of each request, and from a probe of its replicas every second."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

MISSED_PROBES = 2  # in a row, after which it is down
FAILURES = 3  # in a row, after which it is failing
TRIAL_S, LONGEST_TRIAL_S = 2.0, 30.0  # a failing submission gets one request in so long; each failure doubles it


class Fate(StrEnum):
    ANSWERED = "answered"
    FAILED = "failed"  # the model raised an error
    LOST = "lost"  # its replica died
    STUCK = "stuck"  # no replica was working on it
    TIMED_OUT = "timed_out"
    REFUSED = "refused"  # the queue was full
    INVALID = "invalid"  # the request's own fault
    ABANDONED = "abandoned"  # its client left


FAULTS = Fate.FAILED, Fate.LOST, Fate.STUCK, Fate.TIMED_OUT


class Attempt(NamedTuple):
    """Holds what became of one request at one submission."""

    time: float  # of its arrival
    fate: Fate
    seconds: float = 0
    is_check: bool = False
    ttft_s: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class Health:
    has_answered: bool = False  # a probe, ever
    missed_probes: int = 0  # in a row
    failures: int = 0  # in a row
    next_trial_at: float = 0
    refused_at: float = 0  # when its queue last had no room for a live request

    @property
    def is_down(self) -> bool:
        return self.missed_probes >= MISSED_PROBES

    @property
    def is_failing(self) -> bool:
        return self.failures >= FAILURES

    @property
    def is_live(self) -> bool:
        return self.has_answered and not self.missed_probes and not self.is_failing

    def is_preferred(self, now: float) -> bool:
        """Returns whether it keeps its place in routing. Otherwise it is only asked when the others cannot answer."""
        return not self.missed_probes and (not self.is_failing or now >= self.next_trial_at)

    def after_probe(self, answered: bool) -> "Health":
        if answered:  # one that is back from being down starts afresh: its lost requests are explained
            return replace(self, has_answered=True, missed_probes=0, failures=0 if self.is_down else self.failures)
        return replace(self, missed_probes=self.missed_probes + 1)

    def after_sending(self, now: float) -> "Health":
        if not self.is_failing:
            return self
        return replace(self, next_trial_at=now + min(LONGEST_TRIAL_S, TRIAL_S * 2 ** min(8, self.failures - FAILURES)))

    def after(self, attempt: Attempt) -> "Health":
        if attempt.fate in FAULTS:
            return replace(self, failures=self.failures + 1)
        if attempt.fate == Fate.ANSWERED and self.failures:
            return replace(self, failures=0)
        if attempt.fate == Fate.REFUSED and not attempt.is_check:
            return replace(self, refused_at=attempt.time)
        return self


def pooled(views: Sequence[Health]) -> Health:
    """Returns what several gateways know together. One that reaches the replicas shows that they are up."""
    informed = [view for view in views if view.has_answered] or views
    return Health(
        has_answered=any(view.has_answered for view in views),
        missed_probes=min(view.missed_probes for view in informed),
        failures=sum(view.failures for view in views),
        next_trial_at=max(view.next_trial_at for view in views),
        refused_at=max(view.refused_at for view in views),
    )
