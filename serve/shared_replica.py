"""A replica that holds one base, and a light chat model on it for each submission that shares it."""

import asyncio
import contextlib
import gc
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from conf.schema import EngineSettings
from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.replica import Compute, Host, Piece, fetch, warm_up


class SharedReplica:
    """Any member may be torn down, so a replica starts empty, and loads a member when it first hears of it."""

    async def __init__(self, engine: EngineSettings, artifacts_url: str) -> None:  # type: ignore[misc]
        self._artifacts, self._compute = Artifacts(artifacts_url), Compute(engine.threads)
        self._hosts: dict[str, asyncio.Task[Host]] = {}
        self._users: Counter[str] = Counter()
        self._evicted: set[str] = set()  # a late request for one of them must not leave it loaded
        self._base = await self._on_compute(_empty_base, engine, self._compute)

    async def admit(self, submission: Submission) -> None:
        self._evicted.discard(submission.id)
        async with self._using(submission):
            pass

    async def evict(self, submission: Submission) -> None:
        self._evicted.add(submission.id)
        self._tidy(submission.id)

    async def shortcuts(self, submission: Submission) -> dict[str, str]:
        return self._compute.backend.shortcuts.report

    async def infer(self, body: dict[str, Any], submission: Submission) -> Piece:
        async with self._using(submission) as host:
            return await host.infer(body)

    async def stream(self, body: dict[str, Any], submission: Submission) -> AsyncGenerator[Piece, None]:
        async with self._using(submission) as host, contextlib.aclosing(host.stream(body)) as pieces:
            async for piece in pieces:
                yield piece

    def check_health(self) -> None:
        for loading in self._hosts.values():
            if loading.done() and not loading.exception():
                loading.result().check_health()

    @contextlib.asynccontextmanager
    async def _using(self, submission: Submission) -> AsyncIterator[Host]:
        if (id := submission.id) not in self._hosts:
            self._hosts[id] = asyncio.create_task(self._load(submission))
            self._hosts[id].add_done_callback(lambda _: self._tidy(id))
        self._users[id] += 1
        try:
            yield await asyncio.shield(self._hosts[id])
        finally:
            self._users[id] -= 1
            self._tidy(id)

    async def _load(self, submission: Submission) -> Host:
        source = await asyncio.to_thread(fetch, submission, self._artifacts)
        model = await self._on_compute(self._base.adapt, source, submission.settings)
        await self._on_compute(warm_up, model, source)
        return Host(model, submission.settings.serve.batch_tokens or self._compute.backend.batch_tokens, self._compute)

    def _tidy(self, id: str) -> None:
        """Forgets a member that no one is using, if it was evicted or did not load."""
        if self._users[id] or not ((loading := self._hosts.get(id)) and loading.done()):
            return
        if loading.exception():
            del self._hosts[id]
        elif id in self._evicted:
            (loop := self._hosts.pop(id).result().scheduler.task).cancel()
            loop.add_done_callback(lambda _: self._compute.submit(gc.collect))  # a model is full of cycles

    async def _on_compute(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._compute.submit(work, *arguments))


def _empty_base(engine: EngineSettings, compute: Compute) -> Any:
    from modeling.chat.shared import SharedBase

    gc.freeze()
    return SharedBase(engine, compute.backend)
