"""Joins concurrent requests into batches. It touches no tensor: `pick` chooses, `Batcher` delivers."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

PATIENCE_S = 0.001  # for each of its tokens, a request lets shorter ones pass for this long
SPREAD = 4  # a batch takes no request that is more than so many times as long as its first
SHORT = 64  # tokens; requests up to this length always go together


Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Waiting(Generic[Item, Result]):
    item: Item
    tokens: int
    arrived: float
    future: asyncio.Future[Result]


def pick(waiting: Sequence[Waiting[Item, Result]], budget: int) -> list[Waiting[Item, Result]]:
    """Returns the next batch. Short requests go before long ones and apart from them, and none waits forever."""
    first, *rest = sorted(waiting, key=lambda request: request.arrived + PATIENCE_S * request.tokens)
    batch, total = [first], first.tokens
    for request in rest:
        if total + request.tokens <= budget and request.tokens <= max(SHORT, SPREAD * first.tokens):
            batch.append(request)
            total += request.tokens
    return batch


class Batcher(Generic[Item, Result]):
    """Runs one batch at a time on `thread`. It never waits for a batch to fill."""

    def __init__(self, run: Callable[[list[Item]], Sequence[Result]], budget: int, thread: ThreadPoolExecutor) -> None:
        self._run, self._budget, self._thread = run, budget, thread
        self._waiting: list[Waiting[Item, Result]] = []
        self._work = asyncio.Event()
        self.task = asyncio.create_task(self._serve())

    async def submit(self, item: Item, tokens: int) -> Result:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append(Waiting(item, tokens, time.monotonic(), future))
        self._work.set()
        return await future

    async def _serve(self) -> None:
        while True:
            # A request is done once it has its reply, or once its client has gone.
            self._waiting = [request for request in self._waiting if not request.future.done()]
            if self._waiting:
                await self._deliver(pick(self._waiting, self._budget))
            else:
                self._work.clear()
                await self._work.wait()

    async def _deliver(self, batch: list[Waiting[Item, Result]]) -> None:
        try:
            results = await asyncio.wrap_future(self._thread.submit(self._run, [request.item for request in batch]))
        except Exception as error:
            if batch[1:]:  # find out whose fault it was
                for request in batch:
                    await self._deliver([request])
            elif not batch[0].future.done():
                batch[0].future.set_exception(error)
            return
        for request, result in zip(batch, results, strict=True):
            if not request.future.done():
                request.future.set_result(result)
