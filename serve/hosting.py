"""Which applications run. A submission has one of its own, or shares one with the others on its base."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from modeling.placement import Need
from registry.lease import lease
from registry.store import Registry
from registry.submission import Status, Submission
from serve import applications
from serve.control.placement import GpuPlacer

BROKEN = "DEPLOY_FAILED"


class Hosting:
    def __init__(self, registry: Registry, artifacts_url: str, placer: GpuPlacer) -> None:
        self._registry, self._artifacts_url, self._placer = registry, artifacts_url, placer

    def holding(self, id: str, wait: bool = True) -> AbstractContextManager[bool]:
        """While it is held, no one else starts or stops this submission's replicas."""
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
        """Frees what the submission has in memory, once its requests are answered. The caller is `holding` it."""
        with self._changing(key := submission.application):
            others = [other for other in self._members(key) if other.id != submission.id]
            if not any(other.status == Status.DEPLOYED or self._is_claimed(other) for other in others):
                applications.stop(key)
            elif applications.running().get(key) == "RUNNING":
                applications.ask_replicas(submission, "evict")

    def reconcile(self) -> Iterator[tuple[str, str]]:
        """Makes Serve match the registry. Yields the id of each deployed submission that cannot start, and why."""
        running = applications.running()
        wanted = {submission.application for submission in self._registry.find([Status.DEPLOYED])}
        for key in (wanted ^ running.keys()) | {key for key, status in running.items() if status == BROKEN}:
            with self._changing(key, wait=False) as held:
                failed = self._mend(key) if held else []
            yield from failed

    def _mend(self, key: str) -> list[tuple[str, str]]:
        if any(map(self._is_claimed, members := self._members(key))):
            return []
        deployed = [member for member in members if member.status == Status.DEPLOYED]
        if not deployed:
            applications.stop(key)
        elif (status := applications.running().get(key)) is None:
            self._start(deployed[0], self._placer.share)  # it had room, and waits for it to come back
        elif status == BROKEN:
            return [(member.id, applications.failure(key)) for member in deployed]
        return []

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
        """Its pipeline, or whoever is `holding` it, decides whether it runs."""
        with self.holding(submission.id, wait=False) as is_free:
            return submission.status == Status.PENDING or not is_free
