"""Runs one loaded model for many requests at once."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from typing import TYPE_CHECKING, TypeVar, cast

from conf.body import Body
from conf.errors import InputError
from modeling.kinds.request import Piece
from serve.replica.batching import Batcher
from serve.replica.streaming import Streamer

if TYPE_CHECKING:  # the gateway and the command line import this module, and have no use for torch
    from modeling.backends.base import Backend
    from modeling.kinds.base import Model
    from modeling.kinds.chat.model import ChatModel
    from modeling.kinds.chat.request import ChatRequest

T = TypeVar("T")
# A request's own fault is returned, not raised, so that Serve neither logs nor counts it.
PieceOrError = Piece | InputError


class ComputeThread(ThreadPoolExecutor):
    """Owns the one thread on which a replica computes, since OpenMP keeps a team for each thread."""

    def __init__(self, threads: int | None) -> None:
        super().__init__(1)
        self._wanted_threads = threads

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
            with self.backend.working():
                return work(*arguments)

        return super().submit(announced)

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self.submit(work, *arguments))


class ModelRunner:
    """Tokenises on a thread of its own, and computes on `compute` alone. A model with an `engine` is streamed."""

    def __init__(self, model: Model, batch_tokens: int, compute: ThreadPoolExecutor) -> None:
        self._model, self._tokenizer = model, ThreadPoolExecutor(1)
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

    def check_health(self) -> None:
        if self.scheduler.task.done():
            raise RuntimeError("The batch loop has ended.")
