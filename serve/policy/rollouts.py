"""Whether a canary is rolled back, waits or gets more traffic, and what a rollback by hand returns to."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from conf.schema import SloSettings
from load_tests.report import Report, Sample, summarise
from load_tests.traffic.base import traffic_of
from registry.submission import Cause, Status, Submission
from serve.policy import blame
from serve.policy.decisions import Decision, Flag, Remove, Replace, SetWeight
from serve.policy.health import FAULTS, Attempt, Fate
from serve.policy.routing import are_twins
from serve.policy.verdicts import Outcome, limits, live_failures, live_slowness

WINDOW_S = 120  # of the live traffic that is judged
LEAD_S = 60  # before it: traffic of that time may have left a queue
CRASH_S = 5  # requests that are lost this close together count as one failure
CONTROL_SAMPLES = 10  # of the incumbent's, to tell whether it is slow too
TOGETHER_S = 10  # two precisions of one model that are submitted so close together are rolled back as one
GOOD_ANSWERS = 20  # in a step, for the weight to rise without a check


def evidence_since(canary: Submission, now: float) -> float:
    """Returns the time from which `advance` needs the attempts."""
    return min(canary.ramped_at, now - WINDOW_S - LEAD_S)


def advance(
    canary: Submission,
    attempts: Sequence[Attempt],
    incumbent: Submission,
    incumbent_attempts: Sequence[Attempt],
    live: Collection[str],
    now: float,
) -> list[Decision]:
    """Rolls back, raises the weight or waits. `live` holds the ids of the submissions that are live."""
    slo, since = _live_slo(canary), max(canary.changed_at, now - WINDOW_S)
    samples, control = _samples(attempts, since), summarise(_samples(incumbent_attempts, since))
    if incumbent.id in live and (breach := live_failures(summarise(samples), slo, control)):
        return [Remove(canary, Cause.ROLLOUT, f"Rolled back: {breach}.")]
    if breach := live_slowness(samples, slo, control):
        recent = [attempt for attempt in attempts if attempt.time >= since - LEAD_S]
        is_own = (
            incumbent.id in live
            and control.requests - control.failures >= CONTROL_SAMPLES
            and not any(limit.measured(control) > limit.ms for limit in limits(slo, None))
            and not blame.is_crowded(canary, recent, now - max(canary.changed_at, since - LEAD_S))
            and live_slowness(blame.sped_up(samples, blame.slowdown(incumbent, control)), slo, control)
        )
        if is_own:
            return [Remove(canary, Cause.ROLLOUT, f"Rolled back: {breach}.")]
        if not passed_since(canary, since):  # the flag brings a check, which can tell whose fault it is
            message = f"Its rollout waits for a check, since {breach} and the cause is unclear."
            return [] if Cause.BUSY in canary.flags else [Flag(canary, Cause.BUSY, message)]

    if canary.is_paused or now - canary.ramped_at < canary.settings.rollout.step_s:
        return []
    has_evidence = _are_good(summarise(_samples(attempts, canary.ramped_at)), slo, control) or passed_since(
        canary, canary.ramped_at
    )
    if not (has_evidence and canary.id in live and not canary.strikes):
        return []
    return [SetWeight(canary, 2 * canary.ramp) if 2 * canary.ramp < 1 else Replace(canary)]


def _are_good(step: Report, slo: SloSettings, incumbent: Report) -> bool:
    """Returns whether a step's live answers are enough, and within the limits as they stand."""
    is_quick = all(limit.measured(step) <= limit.ms for limit in limits(slo, incumbent))
    return (
        is_quick and step.requests - step.failures >= GOOD_ANSWERS and step.failures <= slo.error_rate * step.requests
    )


def passed_since(submission: Submission, since: float) -> bool:
    check = submission.figures.get("stress")
    return check is not None and check["verdict"] == Outcome.PASS and check.get("window", [0])[0] >= since


def _samples(attempts: Sequence[Attempt], since: float) -> list[Sample]:
    """Returns the live requests that say something of a submission's speed or faults. A refusal is a matter of load."""
    samples, crashed_at = [], -float("inf")
    for attempt in attempts:
        if attempt.is_check or attempt.time < since or attempt.fate in (Fate.REFUSED, Fate.INVALID):
            continue
        if attempt.fate in (Fate.LOST, Fate.STUCK):
            if (ended := attempt.time + attempt.seconds) - crashed_at < CRASH_S:
                continue
            crashed_at = ended
        error = str(attempt.fate) if attempt.fate in FAULTS else None
        samples.append(
            Sample("", attempt.time, 1000 * attempt.seconds, error, attempt.ttft_s and 1000 * attempt.ttft_s)
        )
    return samples


def _live_slo(submission: Submission) -> SloSettings:
    """Returns the limits on live traffic.

    A generated reply takes as long as its caller lets it, so its whole latency has no absolute limit.
    """
    slo = submission.settings.slo
    return replace(slo, p50_ms=None, p95_ms=None, p99_ms=None) if traffic_of(str(submission.kind)).streams else slo


def replaced_reason(successor: Submission) -> str:
    return f"Replaced by {successor.id}."


def rollback(named: Sequence[Submission], once_deployed: Collection[str]) -> tuple[list[Submission], list[Submission]]:
    """Returns what a rollback of one name stops, and what serves in its place. Either may be empty.

    It stops the model deployed last, in both precisions. It returns to what that replaced and what still serves
    beside it, or if there is neither, to the older model that was deactivated last.
    """
    if not (deployed := [s for s in named if s.status == Status.DEPLOYED]):
        return [], []
    last = max(deployed, key=lambda s: s.changed_at)
    new = [s for s in deployed if _came_together(s, last)]
    older = [s for s in named if s.status == Status.INACTIVE and s.id in once_deployed]
    replaced = [s for s in older if s.reason in map(replaced_reason, new)]
    if old := replaced + [s for s in deployed if s not in new]:
        return new, old
    older = [s for s in older if s.created_at < last.created_at and not _came_together(s, last)]
    latest = max(older, key=lambda s: s.changed_at, default=None)
    return new, [s for s in older if latest and _came_together(s, latest)]


def _came_together(one: Submission, other: Submission) -> bool:
    return one == other or (are_twins(one, other) and abs(one.created_at - other.created_at) < TOGETHER_S)
