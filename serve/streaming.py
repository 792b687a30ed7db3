"""Steps a generating model for as long as it has requests, and hands each request its pieces."""

import asyncio
import math
import time
import weakref
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

PIECE_S = (
    0.04  # tokens that come faster than this travel together: a piece's way to the client costs over a millisecond
)


class Streamer:
    def __init__(self, model: Any, thread: ThreadPoolExecutor) -> None:
        self._model, self._thread = model, thread
        self._queues: dict[Any, asyncio.Queue[Any]] = {}  # by generation
        self._joining: list[Any] = []
        self._told = weakref.WeakKeyDictionary[Any, float]()  # when each generation last gave a piece
        self._work = asyncio.Event()
        self.task = asyncio.create_task(self._serve())

    async def pieces(self, request: Any) -> AsyncGenerator[dict[str, Any], None]:
        """Once it is closed, the request costs no further step."""
        generation = self._model.generation(request)
        queue = self._queues[generation] = asyncio.Queue()
        self._joining.append(generation)
        self._work.set()
        try:
            piece: Any = {}
            while "usage" not in piece:
                if isinstance(piece := await queue.get(), Exception):
                    raise piece
                yield piece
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

    def _step(self) -> list[tuple[Any, Any]]:
        advanced, now = self._model.engine.step(), time.monotonic()
        due = [
            g for g in advanced if not g.cancelled and (not g.running or now - self._told.get(g, -math.inf) >= PIECE_S)
        ]
        found = [(g, piece) for g in due if (piece := g.error or self._news(g)) != {"choices": []}]
        self._told.update((generation, now) for generation, _ in found)
        return found

    def _news(self, generation: Any) -> Any:
        try:
            return self._model.news(generation)
        except Exception as error:  # its reward model's, and no other request's concern
            return error
