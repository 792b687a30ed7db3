"""Takes a request to a submission's replicas: routing, admission, retries and the figures of live traffic."""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Generic, TypeVar

from conf.body import Body
from conf.load import NAME
from load_tests.report import Sample
from load_tests.traffic.base import SUBMISSION_HEADER
from modeling.kinds.request import Piece
from registry.store import Registry, UnknownSubmissionError
from registry.submission import Status, Submission
from serve.gateway.metrics import Metrics
from serve.gateway.wire import ApiError
from serve.policy.routing import Routes
from serve.replica.runner import PieceOrError

log = logging.getLogger("seatrial")

ATTEMPTS = 4  # a replica may die under a request; answering it twice does no harm
LIVE_SAMPLES = 2000  # kept for each submission
TIMEOUT_S = 300
# Serve waits forever for a replica of an application that is gone. So a request to a submission that has left
# service gets this long: little if another of its name can answer, else as long as its replicas may drain.
HAND_OVER_S, DRAIN_S = 3, 60


class ReplicaLostError(Exception):
    """The request was not answered, through no fault of its own."""


Call = Callable[[Submission, Body], AsyncGenerator[PieceOrError, None]]
PieceT = TypeVar("PieceT", bound=Piece)


@dataclass(frozen=True)
class Answer(Generic[PieceT]):
    """Its request holds a place in the queue until `rest` is exhausted or closed."""

    submission: Submission
    first: PieceT
    rest: AsyncGenerator[PieceT, None]
    watch: Callable[[PieceT], Awaitable[None]] | None = None  # sees each piece before the client does

    async def pieces(self) -> AsyncGenerator[PieceT, None]:
        async with aclosing(self.rest):
            piece: PieceT | None = self.first
            while piece is not None:
                if self.watch:
                    await self.watch(piece)
                yield piece
                piece = await anext(self.rest, None)

    async def whole(self) -> PieceT:
        """Returns the one piece of a reply that is not streamed."""
        [piece] = [piece async for piece in self.pieces()]
        return piece


class Dispatcher:
    def __init__(self, registry: Registry, call: Call, default: str | None) -> None:
        self._registry, self._call, self._default = registry, call, default
        self.routes = Routes(registry.find([Status.DEPLOYED]), default)
        self.in_flight: Counter[str] = Counter()
        self.metrics = Metrics(lambda: self.routes, self.in_flight)
        self._live: dict[str, deque[Sample]] = defaultdict(lambda: deque(maxlen=LIVE_SAMPLES))
        self._deadlines: dict[asyncio.Timeout, Submission] = {}  # of the requests in flight
        self._refreshing = asyncio.Lock()  # or an older reading could replace a newer one

    async def refresh(self) -> None:
        async with self._refreshing:
            found = await asyncio.to_thread(self._registry.find, [Status.DEPLOYED])
            if found != self.routes.live:
                before, self.routes = self.routes, Routes(found, self._default)
                for deadline, submission in self._deadlines.items():
                    if submission.id in before.by_id.keys() - self.routes.by_id.keys() and not deadline.expired():
                        grace_s = HAND_OVER_S if submission.name in self.routes.by_name else DRAIN_S
                        deadline.reschedule(asyncio.get_running_loop().time() + grace_s)
                for id in self._live.keys() - self.routes.by_id.keys():
                    del self._live[id]
                self.metrics.forget_all_but(self.routes.by_id)

    def live_samples(self, id: str, since: float) -> list[Sample]:
        return [sample for sample in self._live.get(id, ()) if sample.time >= since]

    async def answer(self, model: str, kind: str, body: Body, user: str | None, is_check: bool) -> Answer[Piece]:
        """Raises ApiError, or InputError for a request that the model cannot take.

        Until its first piece has come, a request can still go to another replica.
        """
        user, failed = user or secrets.token_hex(8), set()
        for attempt in range(ATTEMPTS):
            choices = await self._choices(model, kind, user, is_check)
            submission = next((s for s in choices if s.id not in failed), choices[0])
            try:
                pieces = self._ask(submission, body, is_check)
                return Answer(submission, await anext(pieces), pieces)
            except ReplicaLostError:
                failed.add(submission.id)
                await asyncio.sleep(0.1 * attempt)
                await self.refresh()
            except ApiError:  # its queue is full, or it broke on this request
                failed.add(submission.id)
                if len(failed) >= min(ATTEMPTS, len(choices)):
                    raise
        raise ApiError(503, "unavailable", f"No replica of {model} answered.", {"Retry-After": "1"})

    async def _choices(self, model: str, kind: str, user: str, is_check: bool) -> list[Submission]:
        name = self.routes.name_for(model, kind)
        known = self.routes.by_id.get(name)
        choices = [known] if known else self.routes.ranked(name, user)
        choices = choices or [await asyncio.to_thread(self._look_up, name, is_check)]
        if choices[0].kind != kind:
            raise ApiError(
                400, "invalid_request", f"{model} is of the kind {choices[0].kind}, which has another route."
            )
        return choices

    def _look_up(self, model: str, is_check: bool) -> Submission:
        """Looks in the registry for what the routes do not hold. It never answers 5xx, which clients would retry."""
        try:
            submission = self._registry.get(model)
        except UnknownSubmissionError:
            if not (named := self._registry.find(name=model) if NAME.fullmatch(model) else []):
                names = ", ".join(sorted(self.routes.by_name)) or "none"
                raise ApiError(
                    404, "model_not_found", f"There is no model {model[:80]!r}; deployed: {names}."
                ) from None
            submission = max(named, key=lambda s: (s.status == Status.DEPLOYED, s.changed_at))
        if submission.status == Status.DEPLOYED or (
            is_check and submission.status in (Status.PENDING, Status.INACTIVE)
        ):
            return submission
        status = 410 if submission.status == Status.TORNDOWN else 409
        raise ApiError(
            status,
            f"model_{submission.status}",
            f"{submission.id} is {submission.status}. {submission.reason}",
        )

    async def _first_in_time(self, submission: Submission, pieces: AsyncGenerator[PieceOrError, None]) -> PieceOrError:
        self._deadlines[deadline := asyncio.timeout(TIMEOUT_S)] = submission
        try:
            async with deadline:
                return await anext(pieces)
        except TimeoutError:
            if submission.status == Status.DEPLOYED and submission.id not in self.routes.by_id:
                raise ReplicaLostError from None
            raise
        finally:
            del self._deadlines[deadline]

    async def _ask(self, submission: Submission, body: Body, is_check: bool) -> AsyncGenerator[Piece, None]:
        id, settings, headers = submission.id, submission.settings.serve, {SUBMISSION_HEADER: submission.id}
        if self.in_flight[id] >= settings.queue * settings.replica_range[1]:
            self.metrics.count(submission, 429)
            raise ApiError(429, "rate_limit_error", f"The queue of {id} is full.", headers | {"Retry-After": "1"})
        self.in_flight[id] += 1
        arrived, started, error, status = time.time(), time.perf_counter(), None, 499  # 499: the client left
        first_ms = None
        try:
            async with aclosing(self._call(submission, body)) as pieces:
                piece: PieceOrError | None = await self._first_in_time(submission, pieces)
                first_ms = 1000 * (time.perf_counter() - started) if body.get("stream") else None
                while isinstance(piece, Piece):
                    yield piece
                    async with asyncio.timeout(TIMEOUT_S):
                        piece = await anext(pieces, None)
            status = 422 if piece else 200
        except ReplicaLostError:
            status = 503
            raise
        except Exception as failure:
            log.exception(f"{id} failed on a request.")
            status, error = 500, type(failure).__name__
            raise ApiError(500, "server_error", f"{id} failed on this request.", headers) from None
        finally:
            self.in_flight[id] -= 1
            seconds = time.perf_counter() - started
            self.metrics.count(submission, status, seconds)
            if status != 422 and not is_check and id in self.routes.by_id:
                self._live[id].append(Sample(id, arrived, 1000 * seconds, error, first_ms))
        if piece:
            raise piece
