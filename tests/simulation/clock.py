"""An event loop whose time jumps to its next timer, and blocking code that runs on it as if on a thread."""

import asyncio
import selectors
import time
from types import SimpleNamespace

import greenlet

EPOCH = 1e6


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now, selector = EPOCH, selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, seconds):
        assert seconds is not None, "everything waits, and no timer is left"
        self.now += seconds
        return []

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


async def blocking(function, *arguments):
    """Runs a function in which `wait` may be called."""
    thread = greenlet.greenlet(function)
    result = thread.switch(*arguments)
    while not thread.dead:
        try:
            value = await result
        except (Exception, asyncio.CancelledError) as error:
            result = thread.throw(error)
        else:
            result = thread.switch(value)
    return result


def wait(awaitable):
    return greenlet.getcurrent().parent.switch(awaitable)


class _Event:
    is_set = False

    def set(self):
        self.is_set = True

    def wait(self, seconds):
        time.sleep(seconds)
        return self.is_set


def install(patch, loop):
    """Puts the `time` module, and the threads that renew leases, on the loop's clock."""

    def thread(target, args, daemon):
        return SimpleNamespace(start=lambda: loop.create_task(blocking(target, *args)))

    for name in ("time", "monotonic", "perf_counter"):
        patch.setattr(time, name, loop.time)
    patch.setattr(time, "sleep", lambda seconds: wait(asyncio.sleep(seconds)))
    patch.setattr("registry.lease.threading", SimpleNamespace(Thread=thread, Event=_Event))
