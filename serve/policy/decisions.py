"""What the policy can ask the supervisor to do."""

from collections.abc import Mapping
from dataclasses import dataclass

from registry.submission import Cause, Submission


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
class Replace:
    """Completes a rollout: the submission takes its full weight, and the incumbents that it replaces are removed."""

    submission: Submission


@dataclass(frozen=True)
class Remove:
    """Deactivates a submission. `watch.keep_last` and `watch.dry_run` turn this into a flag with the same `cause`."""

    submission: Submission
    cause: Cause
    reason: str
    figures: Mapping[str, object] | None = None


@dataclass(frozen=True)
class Flag:
    submission: Submission
    cause: Cause
    message: str | None  # None clears it


@dataclass(frozen=True)
class Restart:
    submission: Submission


@dataclass(frozen=True)
class TearDown:
    submission: Submission
    reason: str


Decision = FinishPipeline | StressCheck | SetWeight | Replace | Remove | Flag | Restart | TearDown


def set_flag(submission: Submission, cause: Cause, message: str | None) -> list[Decision]:
    """Returns the decision that gives the flag this message, unless it has it already."""
    return [] if submission.flags.get(cause) == message else [Flag(submission, cause, message)]
