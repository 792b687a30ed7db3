"""Runs one loaded model for many requests at once."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import TYPE_CHECKING, Protocol, cast

from conf.body import Body
from conf.errors import InputError
from modeling.folder.gate_rows import GateRow
from modeling.kinds.chat.request import MAX_PROMPTS, ChatBody, ChatRequest
from modeling.kinds.request import Piece, RequestError
from serve.replica.batching import Batcher
from serve.replica.prompts import Pieces, joined
from serve.replica.streaming import Streamer

if TYPE_CHECKING:  # the gateway and the command line import this module, and have no use for torch
    from modeling.kinds.base import Measure, Model
    from modeling.kinds.chat.engine import Engine, Generation
    from modeling.kinds.chat.frontend import Frontend
    from modeling.kinds.chat.model import ChatModel

# A request's own fault is returned, not raised, so that Serve neither logs nor counts it.
PieceOrError = Piece | InputError


class ModelRunner(ABC):
    """Tokenises on a thread of its own, and computes on `compute` alone."""

    def __init__(self, model: object, compute: ThreadPoolExecutor) -> None:
        self.model, self._compute, self._tokenizer = model, compute, ThreadPoolExecutor(1)

    @abstractmethod
    def _pieces(self, body: Body) -> AsyncGenerator[Piece, None]:
        """Raises InputError."""

    @abstractmethod
    def check_health(self) -> None: ...

    async def prepare(self) -> None:  # noqa: B027
        """Does what the first request would otherwise wait for."""

    def close(self) -> None:
        """Lets go of the model, once no request is using it."""
        self._tokenizer.shutdown(wait=False)

    async def stream(self, body: Body) -> AsyncGenerator[PieceOrError, None]:
        try:
            async with aclosing(self._pieces(body)) as pieces:
                async for piece in pieces:
                    yield piece
        except InputError as error:
            yield error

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
                self._compute.submit(measure.of_model, self.model, row["input"], row["label"])
            )
        except InputError:
            return None


class BatchRunner(ModelRunner):
    """Answers each request in one piece."""

    def __init__(self, model: Model, batch_tokens: int, compute: ThreadPoolExecutor) -> None:
        super().__init__(model, compute)
        self._encode, self.batcher = model.encode, Batcher(model.run, batch_tokens, compute)

    async def _pieces(self, body: Body) -> AsyncGenerator[Piece, None]:
        encoded = await asyncio.wrap_future(self._tokenizer.submit(self._encode, body))
        yield await self.batcher.submit(encoded, encoded.tokens)

    def check_health(self) -> None:
        if self.batcher.task.done():
            raise RuntimeError("The batch loop has ended.")

    def close(self) -> None:
        super().close()
        self.batcher.task.cancel()


class Generating(Protocol):
    """Describes a chat model, with its weights or without them."""

    frontend: Frontend

    def generation(self, request: ChatRequest) -> Generation: ...


class Scheduler(Protocol):
    """Describes what brings generations to their end: the streamer of our own engine, or a relay to another."""

    @property
    def pieces(self) -> Callable[[Frontend, Generation], Pieces]: ...

    def check_health(self) -> None: ...


class ChatRunner(ModelRunner):
    def __init__(self, model: Generating, scheduler: Scheduler, compute: ThreadPoolExecutor) -> None:
        super().__init__(model, compute)
        self._frontend, self._generation, self._scheduler = model.frontend, model.generation, scheduler
        self._compiler = ThreadPoolExecutor(1)  # so that no request without a schema waits for one

    async def _pieces(self, body: Body) -> AsyncGenerator[Piece, None]:
        first, *others = await asyncio.wrap_future(self._tokenizer.submit(self._encode, cast(ChatBody, body)))
        if first.grammar:
            generations = [await asyncio.wrap_future(self._compiler.submit(self._generation, first))]
        else:
            generations = [self._generation(request) for request in (first, *others)]
        each = [self._scheduler.pieces(self._frontend, generation) for generation in generations]
        async with aclosing(joined(each, first.n, first.stream) if others else each[0]) as pieces:
            async for piece in pieces:
                yield piece

    def _encode(self, body: ChatBody) -> list[ChatRequest]:
        bodies = [body | {"prompt": prompt} for prompt in body["prompts"]] if "prompts" in body else [body]
        requests = [self._frontend.encode(one) for one in bodies]
        if sum(request.samples for request in requests) > MAX_PROMPTS:
            raise RequestError(("prompt",), f"may hold {MAX_PROMPTS} prompts, each counted once for every sample")
        return requests

    async def prepare(self) -> None:
        await asyncio.wrap_future(self._compiler.submit(self._frontend.prepare))

    def check_health(self) -> None:
        self._scheduler.check_health()


def runner_for(
    model: Model,
    batch_tokens: int,
    compute: ThreadPoolExecutor,
    streamers: MutableMapping[Engine, Streamer] | None = None,
) -> ModelRunner:
    """A model with an `engine` is streamed. Models that may share an engine must be given the same `streamers`."""
    if not hasattr(model, "engine"):
        return BatchRunner(model, batch_tokens, compute)
    chat, streamers = cast("ChatModel", model), {} if streamers is None else streamers
    return ChatRunner(chat, streamers.setdefault(chat.engine, Streamer(chat.engine, compute)), compute)
