"""A replica that holds one base, and a light model on it for each submission that shares it."""

import asyncio
import contextlib
import gc
import weakref
from collections import Counter
from collections.abc import AsyncIterator, MutableMapping
from typing import TYPE_CHECKING

from conf.schema import EngineSettings
from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.replica.base import BaseReplica
from serve.replica.loading import empty_base, fetch, warm_up
from serve.replica.runner import ModelRunner, runner_for
from serve.replica.streaming import Streamer

if TYPE_CHECKING:
    from modeling.kinds.chat.engine import Engine


class SharedReplica(BaseReplica):
    """Any member may be torn down, so a replica starts empty, and loads a member when it first hears of it."""

    async def __init__(self, kind: str, engine: EngineSettings, artifacts_url: str, application: str = "base") -> None:  # type: ignore[misc]
        self._start_computing(engine.threads, application)
        self._artifacts = Artifacts(artifacts_url)
        self._runners: dict[str, asyncio.Task[ModelRunner]] = {}
        self._streamers: MutableMapping[Engine, Streamer] = weakref.WeakValueDictionary()
        self._users: Counter[str] = Counter()
        self._evicted: set[str] = set()  # a late request for one of them must not leave it loaded
        self._base = await self._compute.run(empty_base, kind, engine, self._compute)

    async def admit(self, submission: Submission) -> None:
        self._evicted.discard(submission.id)
        async with self._using(submission):
            pass

    async def evict(self, submission: Submission) -> None:
        self._evicted.add(submission.id)
        self._tidy(submission.id)

    def check_health(self) -> None:
        super().check_health()
        for loading in self._runners.values():
            if loading.done() and not loading.exception():
                loading.result().check_health()

    @contextlib.asynccontextmanager
    async def _using(self, submission: Submission | None) -> AsyncIterator[ModelRunner]:
        assert submission
        if (id := submission.id) not in self._runners:
            self._runners[id] = asyncio.create_task(self._load(submission))
            self._runners[id].add_done_callback(lambda _: self._tidy(id))
        self._users[id] += 1
        try:
            yield await asyncio.shield(self._runners[id])
        finally:
            self._users[id] -= 1
            self._tidy(id)

    async def _load(self, submission: Submission) -> ModelRunner:
        source = await asyncio.to_thread(fetch, submission, self._artifacts)
        model = await self._compute.run(self._base.adapt, source, submission.settings)
        batch_tokens = submission.settings.serve.batch_tokens or self._compute.backend.batch_tokens
        runner = runner_for(model, batch_tokens, self._compute, self._streamers)
        try:
            await warm_up(runner, source)
        except Exception:
            self._forget(runner)
            raise
        return runner

    def _tidy(self, id: str) -> None:
        """Forgets a member that no one is using, if it was evicted or did not load."""
        if self._users[id] or not ((loading := self._runners.get(id)) and loading.done()):
            return
        if loading.exception():
            del self._runners[id]
        elif id in self._evicted:
            self._forget(self._runners.pop(id).result())

    def _forget(self, runner: ModelRunner) -> None:
        runner.close()
        self._compute.submit(self._base.forget, runner.model)
        asyncio.get_running_loop().call_later(1, self._compute.submit, gc.collect)  # a model is full of cycles
