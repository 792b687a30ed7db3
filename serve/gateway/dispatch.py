"""Takes a request to a submission's replicas: routing, admission and retries."""

import asyncio
import itertools
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Generic, TypeVar

from conf.body import Body
from conf.load import NAME
from load_tests.traffic.base import SUBMISSION_HEADER
from modeling.kinds.request import Piece, TokenCounts
from registry.store import Registry, UnknownSubmissionError
from registry.submission import Status, Submission
from serve.gateway.metrics import Metrics
from serve.gateway.monitor import Monitor, Probe, Wait
from serve.gateway.wire import ApiError
from serve.policy.health import Attempt, Fate
from serve.policy.routing import Routes
from serve.replica.runner import PieceOrError

log = logging.getLogger("seatrial")

ATTEMPTS = 4  # a replica may die under a request; answering it twice does no harm
TIMEOUT_S = 300  # for each piece of a reply
RETRY_AFTER = {"Retry-After": "1"}


class ReplicaLostError(Exception):
    """The request was not answered, through no fault of its own."""


class StuckError(ReplicaLostError):
    """No replica was working on the request any more."""


Call = Callable[[Submission, Body, int], AsyncGenerator[PieceOrError, None]]  # the number is the request's ticket
PieceT = TypeVar("PieceT", bound=Piece)


@dataclass
class Visit:
    """Holds one client's request on its way through the gateway."""

    model: str
    kind: str
    body: Body
    user: str | None = None
    is_check: bool = False
    submission: Submission | None = None  # the last one that was asked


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
    def __init__(self, registry: Registry, call: Call, probe: Probe, default: str | None) -> None:
        self._registry, self._call, self._default = registry, call, default
        self.routes = Routes(registry.find([Status.DEPLOYED]), default)
        self.monitor = Monitor(probe, lambda id: id in self.routes.by_id)
        self.metrics = Metrics(lambda: self.routes, self.monitor)
        self.place = 0, 1  # among the gateway's live replicas: its number, and how many they are
        self._tickets = itertools.count(secrets.randbits(62))  # replicas may still hold those of an earlier gateway
        self._refreshing = asyncio.Lock()  # or an older reading could replace a newer one

    async def refresh(self) -> None:
        async with self._refreshing:
            found = await asyncio.to_thread(self._registry.find, [Status.DEPLOYED])
            if found != self.routes.live:
                self.routes = Routes(found, self._default)
            for submission in self.routes.live:
                self.monitor.watch(submission)

    async def answer(self, visit: Visit) -> Answer[Piece]:
        """Raises ApiError, or InputError for a request that the model cannot take.

        Until its first piece has come, a request can still go to another replica.
        """
        user, losses, errors = visit.user or secrets.token_hex(8), Counter[str](), dict[str, ApiError]()
        while losses.total() < ATTEMPTS:
            choices = [s for s in self.monitor.in_order(await self._choices(visit, user)) if s.id not in errors]
            if not choices or sum(error.status == 500 for error in errors.values()) >= ATTEMPTS:
                break
            visit.submission = submission = min(choices, key=lambda s: losses[s.id])
            if losses[submission.id]:
                await asyncio.sleep(0.1 * losses[submission.id])
            try:
                pieces = self._ask(submission, visit)
                return Answer(submission, await anext(pieces), pieces)
            except ReplicaLostError:
                losses[submission.id] += 1
            except ApiError as error:  # its queue is full, or it broke on this request
                errors[submission.id] = error
        if errors:
            raise list(errors.values())[-1]
        raise ApiError(503, "unavailable", f"{visit.model} has no healthy replica at the moment.", RETRY_AFTER)

    async def _choices(self, visit: Visit, user: str) -> list[Submission]:
        name = self.routes.name_for(visit.model, visit.kind)
        known = self.routes.by_id.get(name)
        choices = [known] if known else self.routes.ranked(name, user)
        choices = choices or [await asyncio.to_thread(self._look_up, name, visit.is_check)]
        visit.submission = visit.submission or choices[0]
        if (kind := choices[0].kind) != visit.kind:
            raise ApiError(400, "invalid_request", f"{visit.model} is of the kind {kind}, which has another route.")
        return choices

    def _look_up(self, model: str, is_check: bool) -> Submission:
        """Looks in the registry for what the routes do not hold. Its refusals are no 5xx, which clients would retry."""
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
            {"x-should-retry": "false"},  # OpenAI's clients would retry a 409
        )

    async def _next(
        self, submission: Submission, pieces: AsyncGenerator[PieceOrError, None], ticket: int
    ) -> PieceOrError | None:
        wait = Wait(ticket, asyncio.timeout(TIMEOUT_S), time.time())
        try:
            async with wait.deadline:
                with self.monitor.awaiting(submission, wait):
                    return await anext(pieces, None)
        except TimeoutError:
            if wait.is_stuck:
                raise StuckError from None
            raise

    async def _ask(self, submission: Submission, visit: Visit) -> AsyncGenerator[Piece, None]:
        """A check has a queue of its own, so that live traffic cannot make it fail, nor it live traffic."""
        id, settings, headers = submission.id, submission.settings.serve, {SUBMISSION_HEADER: submission.id}
        arrived, started, ticket = time.time(), time.perf_counter(), next(self._tickets)
        if self.monitor.in_flight(id)[visit.is_check] >= self._part_of(settings.queue_limit):
            self._record(submission, Attempt(arrived, Fate.REFUSED, is_check=visit.is_check))
            raise ApiError(429, "rate_limit_error", f"The queue of {id} is full.", headers | RETRY_AFTER)
        fate, first_s, counts = Fate.ABANDONED, None, TokenCounts()
        try:
            with self.monitor.sending(submission, visit.is_check):
                async with aclosing(self._call(submission, visit.body, ticket)) as pieces:
                    while isinstance(piece := await self._next(submission, pieces, ticket), Piece):
                        first_s, counts = time.perf_counter() - started if first_s is None else first_s, piece.counts
                        yield piece
            fate = Fate.INVALID if piece else Fate.ANSWERED
        except ReplicaLostError as error:
            fate = Fate.STUCK if isinstance(error, StuckError) else Fate.LOST
            raise
        except Exception as error:
            log.exception(f"{id} failed on a request.")
            fate = Fate.TIMED_OUT if isinstance(error, TimeoutError) else Fate.FAILED
            raise ApiError(500, "server_error", f"{id} failed on this request.", headers) from None
        finally:
            seconds, ttft_s = time.perf_counter() - started, first_s if visit.body.get("stream") else None
            self._record(
                submission, Attempt(arrived, fate, seconds, visit.is_check, ttft_s, counts.input, counts.output)
            )
            if first_s is not None:  # the reply has begun, so its route will not learn how it ends
                self.metrics.count_reply(submission, visit.is_check, fate, seconds, counts)
        if piece:
            raise piece

    def _part_of(self, limit: int) -> int:
        """Divides a queue's places among the gateway's replicas. Each has at least one."""
        number, count = self.place
        return max(1, limit // count + (number < limit % count))

    def _record(self, submission: Submission, attempt: Attempt) -> None:
        self.monitor.record(submission, attempt)
        self.metrics.count_attempt(submission, attempt)
