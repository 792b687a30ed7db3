"""Steps an engine for as long as it has requests, and hands each request its pieces."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the gateway imports this module, and has no use for torch
    from modeling.kinds.chat.engine import Engine, Generation
    from modeling.kinds.chat.frontend import Frontend
    from modeling.kinds.chat.pieces import ChatPiece

PIECE_S = 0.04  # tokens that come faster travel together: a piece's way to the client costs over a millisecond


@dataclass
class Listener:
    """Waits for the pieces of one generation."""

    frontend: Frontend
    generation: Generation
    queue: asyncio.Queue[ChatPiece | Exception] = field(default_factory=asyncio.Queue)
    last_piece_at: float = -math.inf

    def due(self) -> ChatPiece | Exception | None:
        """Returns what it should be told now, if anything."""
        generation, now = self.generation, time.monotonic()
        if generation.cancelled or (generation.running and now - self.last_piece_at < PIECE_S):
            return None
        try:
            piece = generation.error or self.frontend.next_piece(generation)
        except Exception as error:  # its reward model's, and no other request's concern
            return error
        if isinstance(piece, Exception) or piece.choices:
            self.last_piece_at = now
            return piece
        return None

    async def pieces(self) -> AsyncGenerator[ChatPiece, None]:
        while True:
            if isinstance(piece := await self.queue.get(), Exception):
                raise piece
            yield piece
            if piece.is_last:
                return


class Streamer:
    def __init__(self, engine: Engine, thread: ThreadPoolExecutor) -> None:
        self._engine, self._thread = engine, thread
        self._listeners: dict[Generation, Listener] = {}
        self._joining: list[Generation] = []
        self._task: asyncio.Task[None] | None = None  # while there is work

    async def pieces(self, frontend: Frontend, generation: Generation) -> AsyncGenerator[ChatPiece, None]:
        """Yields the reply as it grows. Once it is closed, the request costs no further step."""
        self.check_health()
        listener = self._listeners[generation] = Listener(frontend, generation)
        self._joining.append(generation)
        self._task = self._task or asyncio.create_task(self._serve())
        try:
            async for piece in listener.pieces():
                yield piece
        finally:
            generation.cancelled = True
            del self._listeners[generation]

    def check_health(self) -> None:
        if self._task and self._task.done():
            raise RuntimeError("The batch loop has ended.")

    async def _serve(self) -> None:
        while self._joining or self._engine.generations:
            self._engine.generations += self._joining
            self._joining.clear()
            for listener, piece in await asyncio.wrap_future(self._thread.submit(self._steps)):
                listener.queue.put_nowait(piece)
        self._task = None

    def _steps(self) -> list[tuple[Listener, ChatPiece | Exception]]:
        """Steps until there is news, or other work should get its turn. Handing over takes a tenth of a short step."""
        deadline = time.monotonic() + PIECE_S
        while True:
            listeners = filter(None, map(self._listeners.get, self._engine.step()))
            found = [(listener, piece) for listener in listeners if (piece := listener.due())]
            if found or self._joining or not self._engine.generations or time.monotonic() > deadline:
                return found
