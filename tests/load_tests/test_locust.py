import asyncio
import itertools
import json
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from conf.errors import InputError
from conf.schema import StressSettings
from load_tests.inputs import read_inputs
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


def test_a_run_that_passes_with_a_tolerated_failure_ends_with_status_0(gateway, tmp_path):
    calls, id = itertools.count(), gateway.add("tickets", "slo.error_rate=0.2", "slo.p95_ms=null")

    async def fail_once(_):
        assert next(calls) != 3

    gateway.before_answer = fail_once
    command = [sys.executable, "-m", "locust", "-f", LOCUSTFILE, "--headless", "-u1", "-t60", f"--host={gateway.url}"]
    command += ["--model=tickets", "--rate=20", "--requests=25", "--warmup=0", "--hand-in"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, gateway.registry.get(id).figures["stress"]["failures"]) == (0, 1), done.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "holds no request"),
        (b"{}\n", "line 1 is not a request"),
        (b"\n[", "line 2"),
        (b"\xff", "cannot be read"),
    ],
)
def test_a_file_of_requests_may_have_a_mark_and_empty_lines_and_a_bad_one_is_named(tmp_path, content, message):
    (path := tmp_path / "inputs").write_bytes(b"\xef\xbb\xbf" + INPUTS + b"\r\n\r\n")
    assert read_inputs(str(path), "decision") == [json.loads(INPUTS)]
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_inputs(str(path), "decision")
