"""Which applications run. A submission has one of its own, or shares one with the others on its base."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from modeling.backends.placement import Need
from registry.lease import lease
from registry.store import Registry
from registry.submission import Status, Submission
from serve.control import applications
from serve.control.placement import GpuPlacer
from serve.policy import duties
from serve.policy.duties import BROKEN, Deactivate


class Hosting:
    def __init__(self, registry: Registry, artifacts_url: str, placer: GpuPlacer) -> None:
        self._registry, self._artifacts_url, self._placer = registry, artifacts_url, placer

    def lock(self, id: str, wait: bool = True) -> AbstractContextManager[bool]:
        """Returns the submission's lock. While it is held, no one else starts or stops this submission's replicas."""
        return lease(self._registry.engine, f"submission/{id}", wait)

    def ensure(self, submission: Submission) -> None:
        """Returns once the submission's replicas answer."""
        with self._changing(key := submission.application):
            if (status := applications.running().get(key)) in (BROKEN, "DELETING"):
                applications.stop(key)
            if status in (None, BROKEN, "DELETING"):
                self._start(submission, self._placer.reserve)
        applications.wait_for(applications.PREFIX + key, submission.settings.serve.start_timeout_s)
        if submission.shares_base:
            applications.ask_replicas(submission, "admit")

    def release(self, submission: Submission) -> None:
        """Frees what the submission has in memory, once its requests are answered. The caller holds its lock."""
        with self._changing(key := submission.application):
            others = [other for other in self._members(key) if other.id != submission.id]
            if not any(other.status == Status.DEPLOYED or self._is_claimed(other) for other in others):
                applications.stop(key)
            elif applications.running().get(key) == duties.RUNNING:
                applications.ask_replicas(submission, "evict")

    def reconcile(self) -> Iterator[Deactivate]:
        """Makes Serve match the registry. Yields what is left to do about the submissions that cannot start."""
        for key in duties.mismatched_applications(self._registry.find([Status.DEPLOYED]), applications.running()):
            with self._changing(key, wait=False) as held:
                failed = self._reconcile(key) if held else []
            yield from failed

    def _reconcile(self, key: str) -> list[Deactivate]:
        if any(map(self._is_claimed, members := self._members(key))):
            return []
        status, failed = applications.running().get(key), []
        for decision in duties.reconcile(key, members, status, applications.failure(key) if status == BROKEN else ""):
            match decision:
                case duties.StopReplicas():
                    applications.stop(key)
                case duties.StartReplicas(submission):
                    self._start(submission, self._placer.share)  # it had room, and waits for it to come back
                case Deactivate():
                    failed.append(decision)
        return failed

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
