"""Runs one loaded model for many requests at once."""

from __future__ import annotations

import asyncio
import functools
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from typing import TYPE_CHECKING, TypeVar, cast

import psutil

from conf.body import Body
from conf.errors import InputError
from modeling.folder.gate_rows import GateRow
from modeling.kinds.request import Piece
from serve.replica.batching import Batcher
from serve.replica.streaming import Streamer

if TYPE_CHECKING:  # the gateway and the command line import this module, and have no use for torch
    from modeling.backends.base import Backend
    from modeling.kinds.base import Measure, Model
    from modeling.kinds.chat.model import ChatModel
    from modeling.kinds.chat.request import ChatRequest

STALL_S = 20  # work that has used no CPU time for this long is waiting for something that will not come
STALL_LOOKS = 5  # in a row, so that a process which was stopped and continued is not taken for a stalled one

T = TypeVar("T")
# A request's own fault is returned, not raised, so that Serve neither logs nor counts it.
PieceOrError = Piece | InputError


class ComputeThread(ThreadPoolExecutor):
    """Owns the one thread on which a replica computes, since OpenMP keeps a team for each thread."""

    def __init__(self, threads: int | None) -> None:
        super().__init__(1)
        self._wanted_threads = threads
        self._working: tuple[int, float] | None = None  # the thread's id, and when its present work began
        self._progress: object = None  # as last seen
        self._idle_since, self._idle_looks = 0.0, 0

    @functools.cached_property
    def backend(self) -> Backend:
        """It is made by the first piece of work, on that thread."""
        from modeling.backends import machine
        from modeling.backends.select import default_backend

        machine.claim(self._wanted_threads)
        backend = default_backend()
        backend.share_threads(self._wanted_threads)
        return backend

    def submit(self, work: Callable[..., T], /, *arguments: object) -> Future[T]:  # type: ignore[override]
        def announced() -> T:
            self._working = threading.get_native_id(), time.monotonic()
            try:
                with self.backend.working():
                    return work(*arguments)
            finally:
                self._working = None

        return super().submit(announced)

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self.submit(work, *arguments))

    def is_stalled(self) -> bool:
        """Returns whether its work hangs. Work that is merely long keeps using CPU time, on a GPU too."""
        working, now = self._working, time.monotonic()
        if not working or now - working[1] < 1:
            return False
        used = [thread for thread in psutil.Process().threads() if thread.id == working[0]]
        if not used or (working, used) != self._progress:
            self._progress, self._idle_since, self._idle_looks = (working, used), now, 0
        self._idle_looks += 1
        return self._idle_looks > STALL_LOOKS and now - self._idle_since > STALL_S


class ModelRunner:
    """Tokenises on a thread of its own, and computes on `compute` alone. A model with an `engine` is streamed."""

    def __init__(self, model: Model, batch_tokens: int, compute: ThreadPoolExecutor) -> None:
        self._model, self._compute, self._tokenizer = model, compute, ThreadPoolExecutor(1)
        generates = hasattr(model, "engine")
        self.scheduler = (
            Streamer(cast("ChatModel", model), compute) if generates else Batcher(model.run, batch_tokens, compute)
        )

    async def stream(self, body: Body) -> AsyncGenerator[PieceOrError, None]:
        try:
            encoded = await asyncio.wrap_future(self._tokenizer.submit(self._model.encode, body))
        except InputError as error:
            yield error
            return
        if isinstance(self.scheduler, Batcher):
            yield await self.scheduler.submit(encoded, encoded.tokens)
            return
        async with aclosing(self.scheduler.pieces(cast("ChatRequest", encoded))) as pieces:
            async for piece in pieces:
                yield piece

    async def infer(self, body: Body) -> PieceOrError:
        """Answers a request that is not streamed, and so has one piece."""
        [piece] = [piece async for piece in self.stream(body)]
        return piece

    async def score(self, measure: Measure, row: GateRow) -> float | None:
        """Returns the model's score on a labelled row, or None if it cannot take the row."""
        if measure.of_reply:
            reply = await self.infer(row["input"])
            return None if isinstance(reply, InputError) else measure.of_reply(reply, row["label"])
        assert measure.of_model
        try:
            return await asyncio.wrap_future(
                self._compute.submit(measure.of_model, self._model, row["input"], row["label"])
            )
        except InputError:
            return None

    def check_health(self) -> None:
        if self.scheduler.task.done():
            raise RuntimeError("The batch loop has ended.")
