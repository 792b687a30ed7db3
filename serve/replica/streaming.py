"""Steps a generating model for as long as it has requests, and hands each request its pieces."""

from __future__ import annotations

import asyncio
import math
import time
import weakref
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the gateway imports this module, and has no use for torch
    from modeling.kinds.chat.engine import Generation
    from modeling.kinds.chat.model import ChatModel
    from modeling.kinds.chat.pieces import ChatPiece
    from modeling.kinds.chat.request import ChatRequest

PIECE_S = 0.04  # tokens that come faster travel together: a piece's way to the client costs over a millisecond


class Streamer:
    def __init__(self, model: ChatModel, thread: ThreadPoolExecutor) -> None:
        self._model, self._thread = model, thread
        self._queues: dict[Generation, asyncio.Queue[ChatPiece | Exception]] = {}
        self._joining: list[Generation] = []
        self._last_piece_at: weakref.WeakKeyDictionary[Generation, float] = weakref.WeakKeyDictionary()
        self._work = asyncio.Event()
        self.task = asyncio.create_task(self._serve())

    async def pieces(self, request: ChatRequest) -> AsyncGenerator[ChatPiece, None]:
        """Yields the reply as it grows. Once it is closed, the request costs no further step."""
        generation = self._model.generation(request)
        queue = self._queues[generation] = asyncio.Queue()
        self._joining.append(generation)
        self._work.set()
        try:
            while True:
                if isinstance(piece := await queue.get(), Exception):
                    raise piece
                yield piece
                if piece.is_last:
                    return
        finally:
            generation.cancelled = True
            del self._queues[generation]

    async def _serve(self) -> None:
        engine = self._model.engine
        while True:
            engine.generations += self._joining
            self._joining.clear()
            if not engine.generations:
                self._work.clear()
                await self._work.wait()
                continue
            for generation, piece in await asyncio.wrap_future(self._thread.submit(self._step)):
                if generation in self._queues:
                    self._queues[generation].put_nowait(piece)

    def _step(self) -> list[tuple[Generation, ChatPiece | Exception]]:
        advanced, now, found = self._model.engine.step(), time.monotonic(), []
        for generation in advanced:
            is_too_soon = now - self._last_piece_at.get(generation, -math.inf) < PIECE_S
            if generation.cancelled or (generation.running and is_too_soon):
                continue
            piece = generation.error or self._next_piece(generation)
            if isinstance(piece, Exception) or piece.choices:
                found.append((generation, piece))
                self._last_piece_at[generation] = now
        return found

    def _next_piece(self, generation: Generation) -> ChatPiece | Exception:
        try:
            return self._model.next_piece(generation)
        except Exception as error:  # its reward model's, and no other request's concern
            return error
