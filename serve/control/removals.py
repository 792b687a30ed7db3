"""The one way in which a deployed submission leaves service with no one acting."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from conf.schema import WatchSettings
from registry.lease import lease
from registry.store import Evidence, Registry
from registry.submission import Cause, Status, Submission
from serve.control import applications, evidence
from serve.control.checks import Check
from serve.control.hosting import Hosting
from serve.policy.verdicts import Outcome, spared_by, strikes_after


class Removals:
    def __init__(self, registry: Registry, hosting: Hosting, watch: WatchSettings) -> None:
        self._registry, self._hosting, self._watch = registry, hosting, watch

    def naming(self, name: str) -> AbstractContextManager[bool]:
        """Returns the lock for changing who serves a name. Without it, two could each count on the other staying."""
        return lease(self._registry.engine, f"name/{name}")

    def live(self, submissions: Sequence[Submission]) -> list[Submission]:
        """Returns those that can be counted on. With the service down nothing runs, and all are taken on trust."""
        return evidence.live(submissions) if applications.is_supervised() else list(submissions)

    def count(self, check: Check) -> Submission:
        """Holds a check for or against its submission, and removes one that has failed too many in a row."""
        submission, verdict = self._registry.get(id := check.submission.id), check.verdict
        if submission.status != Status.DEPLOYED or submission.changed_at != check.submission.changed_at:
            return submission
        self._registry.update(id, strikes=(strikes := strikes_after(submission.strikes, verdict.outcome)))
        if check.excuse:
            self._registry.flag(id, Cause.BUSY, f"It stays deployed, though {verdict.reason}.", check.figures())
        elif verdict.outcome != Outcome.INCONCLUSIVE and Cause.BUSY in submission.flags:
            self._registry.flag(id, Cause.BUSY, None)
        if not strikes and Cause.CHECKS in submission.flags:
            self._registry.flag(id, Cause.CHECKS, None)
        if verdict.outcome == Outcome.FAIL and strikes >= self._watch.failures:
            reason = f"Failed {strikes} stress checks in a row: {verdict.reason}."
            prefix = "Rolled back. " if submission.is_canary else ""
            self.remove(submission, Cause.CHECKS, prefix + reason, submission.figures["stress"])
        return self._registry.get(id)

    def remove(self, submission: Submission, cause: Cause, reason: str, figures: Evidence | None = None) -> None:
        with self.naming(submission.name):
            self.remove_while_naming(submission, cause, reason, figures)

    def remove_while_naming(
        self, submission: Submission, cause: Cause, reason: str, figures: Evidence | None = None
    ) -> None:
        """Deactivates a submission that the policy has found wanting, or flags it if a rule spares it.

        Nothing happens if its status has changed since it was judged. Its replicas are left to drain.
        """
        deployed = {s.id: s for s in self._registry.find([Status.DEPLOYED], submission.name)}
        if not (current := deployed.pop(submission.id, None)) or current.changed_at != submission.changed_at:
            return
        if rule := spared_by(self._watch, is_last=not self.live(list(deployed.values()))):
            if (message := f"{reason} It stays deployed because {rule}.") != current.flags.get(cause):
                self._registry.flag(submission.id, cause, message, figures)
            return
        with self._hosting.lock(submission.id, wait=False) as held:  # whoever holds it is deciding its fate already
            if held:
                self._registry.move(submission.id, Status.INACTIVE, reason, figures)
                applications.ask_gateway("refresh")
                self._hosting.release(submission, wait=False)
