"""What the service decides with no one acting. Each function takes the time and the facts, and returns decisions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from conf.schema import SloSettings, WatchSettings
from load_tests.report import Sample
from load_tests.traffic.base import traffic_of
from registry.submission import Status, Submission
from serve.policy import ratings
from serve.policy.routing import incumbents, ramp_after, replaced_by
from serve.policy.verdicts import live_breach

CLAIM_S = 5  # a command that has just submitted gets this long to take up its own pipeline
RUNNING, BROKEN = "RUNNING", "DEPLOY_FAILED"  # two of Serve's statuses of an application


@dataclass(frozen=True)
class FinishPipeline:
    submission: Submission


@dataclass(frozen=True)
class StressCheck:
    submission: Submission


@dataclass(frozen=True)
class SetWeight:
    submission: Submission
    ramp: float


@dataclass(frozen=True)
class Deactivate:
    submission: Submission
    reason: str


@dataclass(frozen=True)
class DeactivateUnlessSpared:
    """`watch.keep_last` and `watch.dry_run` turn this one into a flag."""

    submission: Submission
    reason: str
    figures: Mapping[str, object] | None = None


@dataclass(frozen=True)
class Flag:
    submission: Submission
    message: str


@dataclass(frozen=True)
class TearDown:
    submission: Submission
    reason: str


@dataclass(frozen=True)
class StartReplicas:
    submission: Submission


@dataclass(frozen=True)
class StopReplicas:
    application: str


Decision = FinishPipeline | StressCheck | SetWeight | Deactivate | DeactivateUnlessSpared | Flag | TearDown


def unclaimed_pipelines(pending: Iterable[Submission], now: float) -> list[Decision]:
    """Picks the pipelines that no command has taken up.

    A submission that came over HTTP has no command, so it need not wait for one.
    """
    return [FinishPipeline(s) for s in pending if s.confined or now - s.created_at > CLAIM_S]


def due_for_check(
    deployed: Iterable[Submission], watch: WatchSettings, rest_until: float, now: float
) -> list[Submission]:
    """Returns the submissions that may be checked now.

    A suspect goes first, with no rest before it, unless its verdict is in and it was spared.
    """
    if watch.period_s is None:
        return []
    due = [s for s in deployed if now - (s.checked_at or 0) >= watch.period_s]
    if suspects := [s for s in due if s.strikes and not s.flag]:
        return suspects
    return due if now >= rest_until else []


def next_check(due: Iterable[Submission], statuses: Mapping[str, str]) -> list[Decision]:
    """Picks the running submission that has waited longest. `statuses` are those of Serve's applications."""
    ready = [s for s in due if statuses.get(s.application) == RUNNING]
    return [StressCheck(min(ready, key=lambda s: s.checked_at or 0))] if ready else []


def end_of_rest(started: float, ended: float, watch: WatchSettings) -> float:
    """Returns when the next check may start, so that checks fill no more than `watch.duty` of the time."""
    return started + (ended - started) / watch.duty


def advance_rollout(
    submission: Submission,
    deployed: Sequence[Submission],
    samples: Sequence[Sample],
    incumbent_samples: Sequence[Sample],
    now: float,
) -> list[Decision]:
    """Rolls back, raises the weight or waits. The samples are those of live traffic since the rollout began."""
    if breach := live_breach(samples, _live_slo(submission), incumbent_samples):
        return [DeactivateUnlessSpared(submission, f"Rolled back: {breach}.")]
    ramp = 1.0
    if incumbents(submission, deployed):
        ramp = ramp_after(submission.settings.rollout, now - submission.changed_at)
    if ramp <= submission.ramp:
        return []
    replaced = replaced_by(submission, deployed) if ramp == 1 else []
    return [*(Deactivate(old, f"Replaced by {submission.id}.") for old in replaced), SetWeight(submission, ramp)]


def _live_slo(submission: Submission) -> SloSettings:
    """Returns the limits on live traffic.

    A generated reply takes as long as its caller lets it, so its whole latency has no absolute limit.
    """
    slo = submission.settings.slo
    return replace(slo, p50_ms=None, p95_ms=None, p99_ms=None) if traffic_of(str(submission.kind)).streams else slo


def count_votes(
    deployed: Iterable[Submission], tallies: Collection[ratings.Tally], watch: WatchSettings
) -> list[Decision]:
    live, decisions = {s.id: s for s in deployed}, list[Decision]()
    for tally in tallies:
        voted_on = {id for pair in tally for id in pair}
        if len(voted_on & live.keys()) > 1:
            rated = ratings.fit(tally)
            for id, reason in ratings.underperformers(rated, live, watch.vote_alpha).items():
                decisions.append(DeactivateUnlessSpared(live[id], reason, {"ratings": [*map(asdict, rated.rows())]}))
    return decisions


def expire(inactive: Iterable[Submission], watch: WatchSettings, now: float) -> list[Decision]:
    if watch.retention_s is None:
        return []
    expired = [s for s in inactive if now - s.changed_at > watch.retention_s]
    reason = f"Inactive for longer than watch.retention_s={watch.retention_s:g}."
    if watch.dry_run:
        return [Flag(s, f"{reason} It is kept because watch.dry_run is on.") for s in expired]
    return [TearDown(s, reason) for s in expired]


def mismatched_applications(deployed: Iterable[Submission], statuses: Mapping[str, str]) -> set[str]:
    """Returns the applications that are missing, unwanted or broken."""
    wanted = {submission.application for submission in deployed}
    return (wanted ^ statuses.keys()) | {key for key, status in statuses.items() if status == BROKEN}


def reconcile(
    application: str, members: Iterable[Submission], status: str | None, failure: str
) -> list[StartReplicas | StopReplicas | Deactivate]:
    """Makes one application match its submissions.

    `status` is None if Serve has no such application, and `failure` is Serve's account of a broken one.
    """
    deployed = [member for member in members if member.status == Status.DEPLOYED]
    if not deployed:
        return [StopReplicas(application)]
    if status is None:
        return [StartReplicas(deployed[0])]
    if status == BROKEN:
        return [Deactivate(member, f"Its replicas did not start again. {failure}") for member in deployed]
    return []
