"""Which applications run. A submission has one of its own, or shares one with the others on its base."""

import contextlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from conf.errors import CheckError
from modeling.backends.placement import Need
from registry.lease import lease
from registry.store import Registry
from registry.submission import Status, Submission
from serve.control import applications, evidence
from serve.control.applications import BROKEN, DELETING, RUNNING, STOP_S
from serve.control.placement import GpuPlacer

DRAIN_S = 600  # the longest that an application outlives its submission, to finish the replies that it has begun
EVICT_S = 5


class Hosting:
    def __init__(self, registry: Registry, artifacts_url: str, placer: GpuPlacer) -> None:
        self._registry, self._artifacts_url, self._placer = registry, artifacts_url, placer
        self._unwanted_since: dict[str, float] = {}

    def lock(self, id: str, wait: bool = True) -> AbstractContextManager[bool]:
        """Returns the submission's lock. While it is held, no one else starts or stops this submission's replicas."""
        return lease(self._registry.engine, f"submission/{id}", wait)

    def ensure(self, submission: Submission) -> None:
        """Returns once the submission's replicas answer."""
        with self._changing(key := submission.application):
            if (status := applications.running().get(key)) in (BROKEN, DELETING):
                applications.stop(key, submission.settings.serve.start_timeout_s)
            if status in (None, BROKEN, DELETING):
                self._start(submission, self._placer.reserve)
        applications.wait_for(applications.PREFIX + key, submission.settings.serve.start_timeout_s)
        if submission.shares_base:
            applications.ask_replicas(submission, "admit")
        deadline = time.monotonic() + STOP_S  # the gateway hears of new replicas a moment later
        while any(health.missed_probes for _, health in evidence.probed([submission])) and time.monotonic() < deadline:
            time.sleep(0.2)

    def release(self, submission: Submission, wait: bool = True) -> None:
        """Frees what the submission has in memory, once its requests are answered. The caller holds its lock.

        Without `wait`, an application that is no longer wanted is left to `reconcile`.
        """
        key, deadline = submission.application, time.monotonic() + DRAIN_S
        while (
            wait
            and not self._is_shared(submission)
            and key in evidence.busy_applications()
            and time.monotonic() < deadline
        ):
            time.sleep(0.25)
        with self._changing(key):
            if not self._is_shared(submission):
                if wait:
                    applications.stop(key, STOP_S)
            elif applications.running().get(key) == RUNNING:
                with contextlib.suppress(CheckError):  # a replica that does not answer is replaced, and starts empty
                    applications.ask_replicas(submission, "evict", EVICT_S)

    def restart(self, submission: Submission) -> None:
        """Deletes its application, which `reconcile` then starts afresh."""
        with self._changing(key := submission.application, wait=False) as held:
            if held and not any(map(self._is_claimed, self._members(key))):
                applications.stop(key)

    def reconcile(self, now: float) -> None:
        """Starts the applications that the registry wants, and stops the others once they are drained."""
        wanted = {submission.application for submission in self._registry.find([Status.DEPLOYED])}
        running = applications.running()
        unwanted = {key for key in running.keys() - wanted if running[key] != DELETING}
        self._unwanted_since = {key: self._unwanted_since.get(key, now) for key in unwanted}
        busy = evidence.busy_applications() if unwanted else set()
        drained = {key for key, since in self._unwanted_since.items() if key not in busy or now - since > DRAIN_S}
        for key in sorted((wanted - running.keys()) | drained):
            with self._changing(key, wait=False) as held:
                if held:
                    self._reconcile(key)

    def _reconcile(self, key: str) -> None:
        if any(map(self._is_claimed, self._members(key))):
            self._unwanted_since.pop(key, None)
        elif not (deployed := [member for member in self._members(key) if member.status == Status.DEPLOYED]):
            applications.stop(key)
        elif key not in applications.running():
            self._start(deployed[0], self._placer.share)  # it had room, and waits for it to come back

    def _is_shared(self, submission: Submission) -> bool:
        """Returns whether another submission needs its application."""
        others = [other for other in self._members(submission.application) if other.id != submission.id]
        return any(other.status == Status.DEPLOYED or self._is_claimed(other) for other in others)

    def _start(self, submission: Submission, place: Callable[[Need], float]) -> None:
        if gpus := place(self._placer.replicas_of(submission)):
            self._registry.update(submission.id, figures={"gpus": gpus})
        applications.start(submission, self._artifacts_url, gpus)

    def _changing(self, key: str, wait: bool = True) -> AbstractContextManager[bool]:
        return lease(self._registry.engine, f"application/{key}", wait)

    def _members(self, key: str) -> list[Submission]:
        return [
            s for s in self._registry.find([Status.PENDING, Status.DEPLOYED, Status.INACTIVE]) if s.application == key
        ]

    def _is_claimed(self, submission: Submission) -> bool:
        """Returns whether its pipeline, or whoever holds its lock, decides if it runs."""
        with self.lock(submission.id, wait=False) as is_free:
            return submission.status == Status.PENDING or not is_free
