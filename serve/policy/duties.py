"""What the service decides with no one acting. Each function takes the time and the facts, and returns decisions."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict

from conf.schema import WatchSettings
from registry.submission import Cause, Submission
from serve.policy import ratings
from serve.policy.decisions import Decision, FinishPipeline, Remove, StressCheck, TearDown, set_flag
from serve.policy.rollouts import passed_since
from serve.policy.verdicts import Outcome

CLAIM_S = 5  # a command that has just submitted gets this long to take up its own pipeline
EVIDENCE_WAIT_S = 2  # past the end of a step, for live traffic to advance a rollout before a check is run for it


def unclaimed_pipelines(pending: Iterable[Submission], now: float) -> list[Decision]:
    """Picks the pipelines that no command has taken up.

    A submission that came over HTTP has no command, so it need not wait for one.
    """
    return [FinishPipeline(s) for s in pending if s.confined or now - s.created_at > CLAIM_S]


def next_check(answering: Sequence[Submission], watch: WatchSettings, rest_until: float, now: float) -> list[Decision]:
    """Picks the submission to check now: one that is suspected or rolling out first, else the longest unchecked."""
    urgent, due = [], []
    names_with_room = {submission.name for submission in answering if Cause.OVERLOADED not in submission.flags}
    for submission in answering:
        is_scheduled = watch.period_s is not None and now - (submission.checked_at or 0) >= watch.period_s
        is_needed = _rollout_needs_check(submission, now)
        if not (is_scheduled or is_needed) or now < _end_of_pause(submission):
            continue
        is_full = Cause.OVERLOADED in submission.flags
        is_in_a_spike = is_full and submission.name not in names_with_room
        is_suspect = submission.strikes or is_full  # full beside a sibling that is not, it may well be slow
        if (is_suspect or is_needed) and not (is_in_a_spike or Cause.CHECKS in submission.flags):
            urgent.append(submission)
        elif now >= rest_until:
            due.append(submission)
    return [StressCheck(s) for s in sorted(urgent or due, key=lambda s: s.checked_at or 0)[:1]]


def _rollout_needs_check(submission: Submission, now: float) -> bool:
    """Returns whether it is a canary about which live traffic has said too little, or nothing clear."""
    if not submission.is_canary or Cause.ROLLOUT in submission.flags:
        return False
    step_ended = submission.ramped_at + submission.settings.rollout.step_s
    is_overdue = not submission.is_paused and now >= step_ended + EVIDENCE_WAIT_S
    lacks_evidence = is_overdue and not passed_since(submission, submission.ramped_at)
    return bool(lacks_evidence or submission.strikes or Cause.BUSY in submission.flags)


def _end_of_pause(submission: Submission) -> float:
    """Returns when a check that did not pass lies as far back as it was long. One trouble must not fail two checks."""
    check = submission.figures.get("stress")
    started, ended = check.get("window", (0, 0)) if check and check["verdict"] != Outcome.PASS else (0, 0)
    return ended + (ended - started)


def end_of_rest(started: float, ended: float, watch: WatchSettings) -> float:
    """Returns when the next check may start, so that checks fill no more than `watch.duty` of the time."""
    return started + (ended - started) / watch.duty


def count_votes(
    deployed: Iterable[Submission], tallies: Collection[ratings.Tally], watch: WatchSettings
) -> list[Decision]:
    live, decisions = {s.id: s for s in deployed}, list[Decision]()
    for tally in tallies:
        voted_on = {id for pair in tally for id in pair}
        if len(voted_on & live.keys()) > 1:
            rated = ratings.fit(tally)
            for id, reason in ratings.underperformers(rated, live, watch.vote_alpha).items():
                decisions.append(Remove(live[id], Cause.VOTES, reason, {"ratings": [*map(asdict, rated.rows())]}))
    return decisions


def expire(inactive: Iterable[Submission], watch: WatchSettings, now: float) -> list[Decision]:
    if watch.retention_s is None:
        return []
    expired = [s for s in inactive if now - s.changed_at > watch.retention_s]
    reason = f"Inactive for longer than watch.retention_s={watch.retention_s:g}."
    if watch.dry_run:
        return [
            flag
            for s in expired
            for flag in set_flag(s, Cause.RETENTION, f"{reason} It is kept because watch.dry_run is on.")
        ]
    return [TearDown(s, reason) for s in expired]
