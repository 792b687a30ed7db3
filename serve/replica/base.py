"""The methods that the gateway and the supervisor call on every replica."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager

from conf.body import Body
from conf.home import home
from conf.logs import keep_log
from modeling.folder.gate_rows import GateRow
from registry.submission import Submission
from serve.replica.compute import ComputeThread
from serve.replica.runner import ModelRunner, PieceOrError


class BaseReplica(ABC):
    """A request names its submission only where replicas are shared. Its `ticket` is the gateway's number for it."""

    def _start_computing(self, threads: int | None, application: str) -> None:
        keep_log(home(), application)
        self._compute, self._tickets = ComputeThread(threads), set[int]()

    @abstractmethod
    def _using(self, submission: Submission | None) -> AbstractAsyncContextManager[ModelRunner]: ...

    async def infer(self, body: Body, submission: Submission | None = None, ticket: int = 0) -> PieceOrError:
        with self._holding(ticket):
            async with self._using(submission) as runner:
                return await runner.infer(body)

    async def stream(
        self, body: Body, submission: Submission | None = None, ticket: int = 0
    ) -> AsyncGenerator[PieceOrError, None]:
        with self._holding(ticket):
            async with self._using(submission) as runner, contextlib.aclosing(runner.stream(body)) as pieces:
                async for piece in pieces:
                    yield piece

    async def probe(self) -> set[int] | None:
        """Returns the tickets of the requests that it is working on, or None if its work hangs."""
        return None if self._compute.is_stalled() else self._tickets.copy()

    async def score(self, rows: Sequence[GateRow], submission: Submission) -> list[float | None]:
        from modeling.kinds.lookup import kind_named  # only a replica needs torch

        measures = kind_named(str(submission.kind)).measures
        async with self._using(submission) as runner:
            return await asyncio.gather(*(runner.score(measures[row["measure"]], row) for row in rows))

    async def shortcuts(self, submission: Submission) -> dict[str, str]:
        return self._compute.backend.shortcuts.report

    def check_health(self) -> None:
        """Serve replaces a replica on which this raises."""
        if self._compute.is_stalled():
            raise RuntimeError("Its computation hangs.")

    @contextlib.contextmanager
    def _holding(self, ticket: int) -> Iterator[None]:
        self._tickets.add(ticket)
        try:
            yield
        finally:
            self._tickets.discard(ticket)
