"""Keeps each submission's health and recent attempts, and ends the wait of requests that no replica is working on."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from registry.submission import Submission
from serve.policy.health import MISSED_PROBES, Attempt, Fate, Health

log = logging.getLogger("seatrial")

PROBE_S, PROBE_TIMEOUT_S = 1.0, 2.0
STUCK_S = 3.5  # a request that no replica has owned for this long is sent elsewhere
KEPT_ATTEMPTS = 4000  # for each submission

# Returns, for each healthy replica that answered within the time, the tickets of the requests that it holds.
Probe = Callable[[Submission, float], Awaitable[Sequence[Collection[int]]]]


@dataclass(eq=False)
class Wait:
    """Holds one request's wait for the next piece of its reply."""

    ticket: int
    deadline: asyncio.Timeout
    owned_at: float  # when it began, or a replica last had its ticket
    missed_probes: int = 0
    is_stuck: bool = False


@dataclass
class _Watched:
    submission: Submission
    health: Health = field(default_factory=Health)
    attempts: deque[Attempt] = field(default_factory=lambda: deque(maxlen=KEPT_ATTEMPTS))
    waits: set[Wait] = field(default_factory=set)
    in_flight: Counter[bool] = field(default_factory=Counter)  # by whether they belong to a check
    replies: int = 0  # ever
    diverted_until: float = 0
    used_at: float = field(default_factory=lambda: time.time())
    probing: asyncio.Task[None] | None = None


class Monitor:
    """Its public coroutines are what the supervisor may ask, through `serve.control.evidence`."""

    IDLE_S = 30  # a submission that is not deployed is watched for this long after its last request

    def __init__(self, probe: Probe, is_deployed: Callable[[str], bool]) -> None:
        self._probe, self._is_deployed = probe, is_deployed
        self._watched: dict[str, _Watched] = {}

    def watch(self, submission: Submission) -> _Watched:
        if not (watched := self._watched.get(submission.id)):
            watched = self._watched[submission.id] = _Watched(submission)
            watched.probing = asyncio.create_task(self._keep_probing(watched))
        if submission.changed_at > watched.submission.changed_at:  # a new status is a new start
            watched.health = replace(watched.health, failures=0)
        if submission.changed_at >= watched.submission.changed_at:
            watched.submission = submission
        watched.used_at = time.time()
        return watched

    def health_of(self, id: str) -> Health:
        return self._watched[id].health if id in self._watched else Health()

    def in_flight(self, id: str) -> Counter[bool]:
        return self._watched[id].in_flight if id in self._watched else Counter()

    def in_order(self, submissions: Sequence[Submission]) -> list[Submission]:
        """Returns those that may answer, with the ones in trouble last."""
        now, watched = time.time(), [self.watch(submission) for submission in submissions]
        ordered = sorted(watched, key=lambda w: (not w.health.is_preferred(now), now < w.diverted_until))
        return [w.submission for w in ordered if not w.health.is_down]

    def record(self, submission: Submission, attempt: Attempt) -> None:
        watched = self._watched[submission.id]
        watched.attempts.append(attempt)
        watched.health = watched.health.after(attempt)
        watched.replies += attempt.fate == Fate.ANSWERED

    @contextlib.contextmanager
    def sending(self, submission: Submission, is_check: bool) -> Iterator[None]:
        watched = self.watch(submission)
        watched.health = watched.health.after_sending(time.time())
        watched.in_flight[is_check] += 1
        try:
            yield
        finally:
            watched.in_flight[is_check] -= 1

    @contextlib.contextmanager
    def awaiting(self, submission: Submission, wait: Wait) -> Iterator[None]:
        (waits := self._watched[submission.id].waits).add(wait)
        try:
            yield
        finally:
            waits.remove(wait)

    async def health(self) -> dict[str, Health]:
        return {id: watched.health for id, watched in self._watched.items()}

    async def probed_health(self, submissions: Sequence[Submission]) -> list[Health]:
        """Probes them now. A miss counts once, however many probes overlap."""

        async def probed(watched: _Watched) -> Health:
            if not await self._tickets_held(watched):
                return watched.health.after_probe(answered=False)
            watched.health = watched.health.after_probe(answered=True)
            return watched.health

        return await asyncio.gather(*(probed(self.watch(submission)) for submission in submissions))

    async def attempts(self, id: str, since: float) -> list[Attempt]:
        return [a for a in self._watched[id].attempts if a.time + a.seconds >= since] if id in self._watched else []

    async def busy_applications(self) -> set[str]:
        return {watched.submission.application for watched in self._watched.values() if watched.in_flight.total()}

    async def divert(self, submission: Submission, seconds: float) -> None:
        """For this long, live requests for its name only come to it when the others have no room."""
        self.watch(submission).diverted_until = time.time() + seconds

    async def _keep_probing(self, watched: _Watched) -> None:
        id = watched.submission.id
        while self._is_deployed(id) or watched.in_flight.total() or time.time() - watched.used_at < self.IDLE_S:
            started, waits, replies = time.time(), list(watched.waits), watched.replies
            held = await self._tickets_held(watched)
            is_only_late = not held and watched.replies > replies and not watched.health.is_down  # under heavy load
            if not is_only_late:
                watched.health = watched.health.after_probe(answered=bool(held))
                self._end_stuck_waits(watched, waits, set[int]().union(*held))
            await asyncio.sleep(max(0, started + PROBE_S - time.time()))
        del self._watched[id]

    async def _tickets_held(self, watched: _Watched) -> Sequence[Collection[int]]:
        try:
            return await self._probe(watched.submission, PROBE_TIMEOUT_S)
        except Exception:
            log.exception(f"{watched.submission.id} could not be probed.")
            return []

    def _end_stuck_waits(self, watched: _Watched, probed: Sequence[Wait], held: Collection[int]) -> None:
        """A long request is left alone, since its replica owns it. `probed` were waiting when the probe was sent."""
        now = time.time()
        for wait in probed:
            wait.missed_probes += 1
            if wait.ticket in held:
                wait.missed_probes, wait.owned_at = 0, now
        for wait in watched.waits:
            is_ownerless = wait.missed_probes >= MISSED_PROBES and now - wait.owned_at >= STUCK_S
            if (is_ownerless or watched.health.is_down) and not wait.deadline.expired():
                wait.is_stuck = True
                wait.deadline.reschedule(asyncio.get_running_loop().time())
