"""The thread on which a replica computes."""

from __future__ import annotations

import asyncio
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import psutil

if TYPE_CHECKING:  # the gateway and the command line import this module, and have no use for torch
    from modeling.backends.base import Backend

STALL_S = 20  # work that has used no CPU time for this long is waiting for something that will not come
STALL_LOOKS = 5  # in a row, so that a process which was stopped and continued is not taken for a stalled one

T = TypeVar("T")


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
