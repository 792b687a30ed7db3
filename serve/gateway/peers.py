"""Makes the replicas of the gateway act as one: in the limits of the queues, the metrics and the supervisor's facts."""

import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from serve.gateway.dispatch import Dispatcher
from serve.gateway.metrics import Counts
from serve.policy import health

SYNC_S, ANSWER_S = 0.5, 5.0  # how long the slowest replica is waited for; a probe alone may take two seconds
SILENCE_S = 3.0  # after which a replica's places in the queues go to the others. A busy one may miss a round.

# Calls a method of `Peers` on every replica, this one too, and returns the answers that came within the time.
Broadcast = Callable[[float, str, tuple[object, ...]], Awaitable[list[Any]]]


@dataclass(frozen=True)
class Report:
    gateway: str
    counts: dict[str, tuple[float, Counts]]  # of each gateway that it has heard of, with the time that they are of
    load: Counts


def _pooled_health(answers: Sequence[Mapping[str, health.Health]]) -> dict[str, health.Health]:
    return {id: health.pooled([one[id] for one in answers if id in one]) for id in set[str]().union(*answers)}


_POOLING: dict[str, Callable[[list[Any]], object]] = {  # by the method of `Monitor`
    "health": _pooled_health,
    "probed_health": lambda answers: [health.pooled(views) for views in zip(*answers, strict=True)],
    "attempts": lambda answers: sorted(itertools.chain(*answers), key=lambda attempt: attempt.time + attempt.seconds),
    "busy_applications": lambda answers: set().union(*answers),
    "divert": lambda answers: None,
}


class Peers:
    def __init__(self, dispatcher: Dispatcher, broadcast: Broadcast | None = None) -> None:
        """Without `broadcast`, this replica is the only one."""
        self._dispatcher, self._broadcast, self._id = dispatcher, broadcast, secrets.token_hex(8)
        self._counts: dict[str, tuple[float, Counts]] = {}  # those of a replica that has ended stay, so no sum falls
        self._heard_at: dict[str, float] = {}

    async def everywhere(self, method: str, *arguments: object, timeout_s: float = ANSWER_S) -> list[Any]:
        answers = await self._broadcast(timeout_s, method, arguments) if self._broadcast else []
        return answers or [await getattr(self, method)(*arguments)]

    async def ask_monitors(self, method: str, *arguments: object) -> object:
        return _POOLING[method](await self.everywhere("ask_monitor", method, *arguments))

    async def ask_monitor(self, method: str, *arguments: object) -> object:
        return await getattr(self._dispatcher.monitor, method)(*arguments)

    async def refresh(self) -> None:
        await self._dispatcher.refresh()

    async def report(self) -> Report:
        metrics = self._dispatcher.metrics
        return Report(self._id, self._counts | {self._id: (time.time(), metrics.counts())}, metrics.load())

    async def sync(self) -> None:
        """Learns which other replicas live, and what each has counted."""
        if not self._broadcast:
            return
        others: list[Report] = [x for x in await self.everywhere("report", timeout_s=SYNC_S) if x.gateway != self._id]
        for gateway, (as_of, counts) in (item for report in others for item in report.counts.items()):
            if gateway != self._id and as_of > self._counts.get(gateway, (0, {}))[0]:
                self._counts[gateway] = as_of, counts
        self._dispatcher.metrics.elsewhere = [*(x for _, x in self._counts.values()), *(x.load for x in others)]
        self._heard_at |= {report.gateway: time.monotonic() for report in others}
        living = [gateway for gateway, heard_at in self._heard_at.items() if time.monotonic() - heard_at < SILENCE_S]
        self._dispatcher.place = sum(gateway < self._id for gateway in living), len(living) + 1
