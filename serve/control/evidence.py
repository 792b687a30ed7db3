"""What the gateway's monitor knows about the submissions. Without a gateway, nothing is known."""

import contextlib
from collections.abc import Iterator, Sequence

from registry.submission import Submission
from serve.control import applications
from serve.policy.health import Attempt, Health

LONGEST_DIVERSION_S = 600  # it ends by itself, should whoever began it be killed


def health() -> dict[str, Health]:
    return applications.ask_gateway("ask_monitor", "health") or {}


def live(submissions: Sequence[Submission]) -> list[Submission]:
    """Returns those that have a healthy replica at this moment, and whose requests do not keep failing."""
    return [submission for submission, found in probed(submissions) if found.is_live]


def probed(submissions: Sequence[Submission]) -> list[tuple[Submission, Health]]:
    found = applications.ask_gateway("ask_monitor", "probed_health", submissions) if submissions else None
    return list(zip(submissions, found or [], strict=False))


def attempts(submission: Submission, since: float) -> list[Attempt]:
    return applications.ask_gateway("ask_monitor", "attempts", submission.id, since) or []


def busy_applications() -> set[str]:
    """Returns the applications that hold a request."""
    return applications.ask_gateway("ask_monitor", "busy_applications") or set()


@contextlib.contextmanager
def diverted(submission: Submission) -> Iterator[None]:
    """For the length of the block, the others of its name take its live traffic, as far as they have room."""
    applications.ask_gateway("ask_monitor", "divert", submission, LONGEST_DIVERSION_S)
    try:
        yield
    finally:
        applications.ask_gateway("ask_monitor", "divert", submission, 0)
