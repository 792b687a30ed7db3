import asyncio
import itertools
import json
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from conf.schema import StressSettings
from load_tests.report import summarise
from load_tests.runner import LOCUSTFILE, Target, run_locust
from tests.support import servers, tiny

INPUTS = json.dumps(tiny.REQUESTS[0]).encode()


def load(gateway, id, **settings):
    return run_locust(Target(gateway.url, "decision", [id], INPUTS, ""), StressSettings(**settings))


def test_a_stall_shows_in_every_request_that_was_due_during_it(gateway):
    calls = itertools.count()

    async def stall(_):
        if next(calls) == 12:
            time.sleep(2)  # the whole server stands still

    gateway.before_answer = stall
    samples = load(gateway, gateway.add("tickets", "serve.queue=64"), rate=20, requests=60, warmup=2)
    assert (len(samples), next(calls), summarise(samples).failures) == (60, 62, 0)
    assert sum(sample.latency_ms > 1000 for sample in samples) >= 19


def test_wrong_content_and_timeouts_are_failures(gateway):
    calls, run = itertools.count(), gateway.model.run
    gateway.before_answer = lambda _: asyncio.sleep(4 * (next(calls) == 0))
    gateway.model.run = lambda batch: [replace(reply, answers={}) for reply in run(batch)]
    report = summarise(load(gateway, gateway.add(), rate=20, requests=5, warmup=0, timeout_s=2))
    assert report.errors == {"the answers are not those of the questions": 4, "no readable reply: timed out": 1}


@pytest.mark.slow
def test_a_distributed_run_by_hand_feeds_the_policy(gateway, tmp_path):
    id, port = gateway.add("tickets", "slo.p50_ms=0.001"), servers.free_port()
    locust = [sys.executable, "-m", "locust", "-f", LOCUSTFILE]
    worker = [*locust, "--worker", "--master-host=127.0.0.1", f"--master-port={port}"]
    master = [*locust, "--master", "--master-bind-host=127.0.0.1", f"--master-bind-port={port}", "--expect-workers=2"]
    master += ["--headless", "-u2", "-r2", "-t6", f"--host={gateway.url}", "--model=tickets", "--rate=10"]
    with servers.running(worker, cwd=tmp_path), servers.running(worker, cwd=tmp_path):
        done = subprocess.run([*master, "--requests=15", "--hand-in"], capture_output=True, text=True, timeout=120)
    submission = gateway.registry.get(id)
    assert (done.returncode, submission.strikes, submission.figures["stress"]["requests"]) == (1, 1, 30), done.stderr
