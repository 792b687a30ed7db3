"""A replica whose model runs in vLLM."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.replica.base import BaseReplica
from serve.replica.loading import fetch, warm_up
from serve.replica.runner import ChatRunner, ModelRunner
from serve.replica.vllm.process import VllmProcess

log = logging.getLogger("seatrial")

WATCH_S = 0.5  # between two looks at the child
MISSED_LOOKS = 3  # in a row, after which it is taken to hang


class RelayReplica(BaseReplica):
    """It lives and dies with its child. The gateway takes the requests of a replica that has died to another."""

    async def __init__(self, submission: Submission, artifacts_url: str, gpus: float) -> None:  # type: ignore[misc]
        # Nothing computes on that thread, which would take memory on the GPU.
        self._start_computing(None, submission.application)
        source = await asyncio.to_thread(fetch, submission, Artifacts(artifacts_url))
        self._vllm, self._missed_looks = VllmProcess(source.folder, gpus), 0
        try:
            from modeling.backends.cpu.backend import CpuBackend  # only a replica needs torch
            from modeling.kinds.chat.loading import stored_reward
            from serve.replica.vllm.relay import Relay

            thread, settings = ThreadPoolExecutor(1), submission.settings
            reward = await asyncio.wrap_future(thread.submit(stored_reward, source, settings, CpuBackend()))
            await self._vllm.started()
            async with self._vllm.http.get("/v1/models") as response:
                positions = (await response.json())["data"][0].get("max_model_len")
            relay = Relay(self._vllm, source, settings.chat, positions, reward, thread)
            self._runner = ChatRunner(relay, relay, ThreadPoolExecutor(8))  # the gate's rows wait there for vLLM
            await warm_up(self._runner, source)
        except BaseException:
            self._vllm.kill()
            await self._vllm.http.close()
            raise
        self._watching = asyncio.create_task(self._watch())

    @contextlib.asynccontextmanager
    async def _using(self, submission: Submission | None) -> AsyncIterator[ModelRunner]:
        from serve.replica.vllm.relay import EngineLostError

        try:
            yield self._runner
        except EngineLostError:
            if not await self._vllm.is_healthy():
                self._end()
            raise

    async def probe(self) -> set[int] | None:
        return None if self._missed_looks else self._tickets.copy()

    async def shortcuts(self, submission: Submission) -> dict[str, str]:
        return {}

    async def _watch(self) -> None:
        while self._missed_looks < MISSED_LOOKS and not self._vllm.has_ended:
            await asyncio.sleep(WATCH_S)
            self._missed_looks = 0 if await self._vllm.is_healthy() else self._missed_looks + 1
        self._end()

    def _end(self) -> None:
        """It does not yield, or other requests would report errors, which are not tried again."""
        log.error("vLLM has ended or hangs, so its replica ends too, and will be replaced.")
        self._vllm.kill()
        os._exit(1)
