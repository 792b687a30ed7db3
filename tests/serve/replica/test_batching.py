import asyncio
import contextlib
import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from serve.replica.batching import Batcher, Waiting, pick
from serve.replica.compute import ComputeThread
from serve.replica.runner import runner_for


def picked(*requests, budget=512):
    return [r.item for r in pick([Waiting(i, *request, None) for i, request in enumerate(requests)], budget)]


def test_a_batch_stays_in_its_budget_and_a_longer_request_runs_alone():
    assert picked((200, 0), (200, 0), (200, 0), (100, 0.2)) == [0, 1, 3]
    assert picked((2000, 0)) == [0]


def test_a_short_request_does_not_wait_for_a_long_one_that_does_not_wait_forever():
    assert picked((500, 0), (1, 0.01)) == [1]
    assert picked((500, 0), (20, 1.0))[0] == 0


def with_batcher(scenario):
    """The model doubles numbers, fails on a negative one, and starts once `gate` is set."""
    batches, gate = [], threading.Event()

    def run(items):
        gate.wait(10)
        batches.append(items)
        if min(items) < 0:
            raise ValueError("negative")
        return [2 * item for item in items]

    async def main():
        with ThreadPoolExecutor(1) as thread:
            return await scenario(Batcher(run, 512, thread), gate)

    return asyncio.run(main()), batches


def test_only_the_bad_request_of_a_batch_fails():
    async def scenario(batcher, gate):
        gate.set()
        results = await asyncio.gather(*(batcher.submit(item, 1) for item in (1, -1, 2)), return_exceptions=True)
        assert not batcher.task.done()
        return results

    (first, bad, last), batches = with_batcher(scenario)
    assert (first, type(bad), last, batches[0]) == (2, ValueError, 4, [1, -1, 2])


def test_clients_that_time_out_cost_nothing_and_harm_no_later_request():
    async def scenario(batcher, gate):
        for item in (1, 2, 3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(batcher.submit(item, 1), 0.01)
        gate.set()
        return await batcher.submit(4, 1)

    assert with_batcher(scenario) == (8, [[1], [4]])


def test_health_covers_the_batch_loop():
    async def scenario():
        host = runner_for(SimpleNamespace(run=list, encode=None), 512, ThreadPoolExecutor(1))
        host.check_health()
        host.batcher.task.cancel()
        await asyncio.sleep(0.01)
        with pytest.raises(RuntimeError, match="batch loop"):
            host.check_health()

    asyncio.run(scenario())


def test_work_that_hangs_is_told_from_work_that_is_long(monkeypatch):
    monkeypatch.setattr("serve.replica.compute.STALL_S", 0.3)
    compute, done = ComputeThread(None), threading.Event()
    compute.backend = SimpleNamespace(working=contextlib.nullcontext)

    def spin():
        while not done.is_set():
            hashlib.sha256(bytes(1 << 20))

    for work, hangs in ((spin, False), (done.wait, True)):
        done.clear()
        running = compute.submit(work)
        looks = [time.sleep(0.1) or compute.is_stalled() for _ in range(22)]
        done.set()
        running.result()
        assert (looks[-1], compute.is_stalled()) == (hangs, False)
