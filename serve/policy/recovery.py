"""What is done about a submission that does not answer, or cannot keep up: flags, restarts, and at last removal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from registry.submission import Cause, Submission
from serve.policy import blame
from serve.policy.decisions import Decision, Remove, Restart, set_flag
from serve.policy.health import FAILURES, Attempt, Health

GRACE_S = 3  # longer than a probe takes, so that a failure that hits siblings too is seen as shared
FAILED_STARTS = 2  # of Serve's application, in each of which Serve itself tries twice
RESTART_S, LONGEST_RESTART_S = 5.0, 60.0
RELAPSES, RELAPSE_S = 3, 600  # so many outages of its own within this time are a crash loop
OVERLOAD_S = 10  # of the traffic that is looked at after a refusal
CALM_S = 30  # without a refusal, after which an overload is over


@dataclass(frozen=True)
class Situation:
    """Holds what is known about a submission that is down."""

    has_answered: bool  # it ran under this gateway; otherwise it is still starting
    start_failure: str | None  # Serve's account, if its replicas fail to start
    is_shared: bool  # storage is away, or it has siblings and none of them is live
    earlier: Sequence["Outage"] = ()  # its last few outages


@dataclass(frozen=True)
class Outage:
    since: float
    own_since: float  # the last time at which a shared cause explained it
    was_shared: bool = False
    is_own: bool = False  # it had run, and has now been down for `GRACE_S` with nothing else to explain it
    failed_starts: int = 0  # since then
    restarts: int = 0
    next_restart_at: float = 0


def recover(
    submission: Submission, outage: Outage | None, situation: Situation, now: float
) -> tuple[Outage, list[Decision]]:
    """Takes one look at a submission that is down. Returns what to remember for the next look, and the decisions."""
    outage, decisions = outage or Outage(now, now), list[Decision]()
    if situation.start_failure and now >= outage.next_restart_at:
        decisions.append(Restart(submission))
        pause_s = min(LONGEST_RESTART_S, RESTART_S * (outage.restarts + 1))
        outage = replace(
            outage, failed_starts=outage.failed_starts + 1, restarts=outage.restarts + 1, next_restart_at=now + pause_s
        )
    if situation.is_shared:
        outage = replace(outage, own_since=now, was_shared=True, failed_starts=0)
    outage = replace(outage, is_own=situation.has_answered and not outage.was_shared and now - outage.since >= GRACE_S)

    if now - outage.since >= GRACE_S and (situation.has_answered or outage.restarts):
        cause = situation.start_failure and f"Its replicas do not start. {situation.start_failure}"
        known = cause or submission.flags.get(Cause.DOWN)
        decisions += set_flag(submission, Cause.DOWN, known or "It has no healthy replica, and gets no traffic.")
    if reason := _reason_to_remove(submission, outage, situation, now):
        prefix = "Rolled back: it" if submission.is_canary else "It"
        decisions.insert(0, Remove(submission, Cause.BROKEN, f"{prefix} {reason}"))
    return outage, decisions


def _reason_to_remove(submission: Submission, outage: Outage, situation: Situation, now: float) -> str | None:
    """A canary gets no time to restart, since its incumbent is there. After a shared failure it does."""
    if outage.failed_starts >= FAILED_STARTS and situation.start_failure:
        return f"has replicas that did not start again. {situation.start_failure}"
    if outage.is_own and submission.is_canary:
        return "has no healthy replica."
    own = [o for o in (*situation.earlier, outage) if o.is_own and now - o.since < RELAPSE_S]
    if outage.is_own and len(own) >= RELAPSES:
        return f"lost its replicas {len(own)} times within {RELAPSE_S // 60} minutes."
    if now - outage.own_since > (timeout_s := submission.settings.serve.start_timeout_s):
        return f"had no healthy replica for serve.start_timeout_s={timeout_s:g}."
    return None


def flags_while_up(submission: Submission, health: Health, attempts: Sequence[Attempt], now: float) -> list[Decision]:
    """Raises and clears the flags of a submission that is not down. `attempts` are those of the last `OVERLOAD_S`."""
    failing = f"Its last {FAILURES} or more requests failed, so others of its name answer first."
    decisions = set_flag(submission, Cause.FAILING, failing if health.is_failing else None)
    if health.has_answered:
        decisions += set_flag(submission, Cause.DOWN, None) + set_flag(submission, Cause.BROKEN, None)
    if now - health.refused_at > CALM_S:
        return decisions + set_flag(submission, Cause.OVERLOADED, None)
    if blame.is_crowded(submission, attempts, OVERLOAD_S):
        fewest, most = submission.settings.serve.replica_range
        remedy = f"It grows to at most {most} replicas." if most > fewest else "A range in serve.replicas lets it grow."
        decisions += set_flag(submission, Cause.OVERLOADED, f"It is overloaded: live traffic fills its queue. {remedy}")
    return decisions
