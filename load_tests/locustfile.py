"""Scheduled load on a Seatrial endpoint: `locust -f load_tests/locustfile.py --help` lists the options.

A user sends on a fixed schedule, whether or not earlier replies have come, and each request is
timed from when it was due. A server that stalls therefore cannot hide it by slowing the test down.
"""

import dataclasses
import itertools
import json
import os
import random
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import gevent
import gevent.pool
from locust import FastHttpUser, events, task
from locust.runners import WorkerRunner

# Locust puts the user's folder first on the import path, and that may hold a `conf` of its own.
ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from conf.body import Body
from conf.kinds import DEFAULT_KIND, served_kinds
from load_tests.report import Sample, summarise, write_samples
from load_tests.traffic.base import CHECK_HEADER, SUBMISSION_HEADER, traffic_of

SAMPLES = ROOT / "conf" / "samples"
CONNECTIONS = 1024  # for each user; a request that must wait for one is still timed from its schedule
samples: list[Sample] = []
finished_users: list[FastHttpUser] = []


class Arrival(NamedTuple):
    time: float
    event: Any  # as `json.loads` gives it


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    parser.add_argument("--model", default="jev-latest", help="Names or ids, separated by commas, asked in turn")
    parser.add_argument("--kind", default=DEFAULT_KIND, choices=served_kinds(), help="The kind of those models")
    parser.add_argument("--rate", type=float, default=4.0, help="Requests a second, for each user and model")
    parser.add_argument("--requests", type=int, default=0, help="Stop after so many for each user and model")
    parser.add_argument("--warmup", type=int, default=5, help="Requests sent first and not measured")
    parser.add_argument("--request-timeout", type=float, default=30.0, help="Seconds until a request has failed")
    parser.add_argument("--inputs", default="", help="JSON Lines of requests; else a sample", include_in_web_ui=False)
    parser.add_argument("--samples", default="", help="Write every raw sample here", include_in_web_ui=False)
    parser.add_argument("--hand-in", action="store_true", help="Give the samples to the service's policy")


def _authorization(*variables: str) -> dict[str, str]:
    key = next(filter(None, map(os.environ.get, variables)), None)
    return {"Authorization": f"Bearer {key}"} if key else {}


class Caller(FastHttpUser):
    host = "http://127.0.0.1:8000"
    concurrency = CONNECTIONS
    network_timeout = connection_timeout = 3600.0  # --request-timeout ends a request first

    def on_start(self) -> None:
        self.options: Any = self.environment.parsed_options
        self.traffic = traffic_of(self.options.kind)
        inputs = Path(self.options.inputs or SAMPLES / f"{self.options.kind}_test.jsonl")
        lines = inputs.read_text(encoding="utf-8-sig").split("\n")
        self.bodies = [json.loads(line) for line in lines if line.strip()]
        self.headers = _authorization("SEATRIAL_API_KEY")
        if secret := os.environ.get("SEATRIAL_CHECK_SECRET"):
            self.headers[CHECK_HEADER] = secret
        self.in_flight = gevent.pool.Group()

    @task
    def follow_the_schedule(self) -> None:
        models = self.options.model.split(",")
        for body, model in itertools.product(random.choices(self.bodies, k=self.options.warmup), models):
            self.send(model, body, due=None)
        interval = 1 / (self.options.rate * len(models))
        start = time.perf_counter() + random.random() * interval  # users must not all send at once
        for index in range(self.options.requests * len(models)) or itertools.count():
            gevent.sleep(max(0, (due := start + index * interval) - time.perf_counter()))
            turn, model = divmod(index, len(models))
            self.in_flight.spawn(self.send, models[model], self.bodies[turn % len(self.bodies)], due)
        self.in_flight.join()
        finished_users.append(self)
        runner: Any = self.environment.runner
        if not isinstance(runner, WorkerRunner) and len(finished_users) >= runner.target_user_count:
            gevent.spawn(runner.quit)
        gevent.sleep(1 << 30)

    def on_stop(self) -> None:
        self.in_flight.join()  # the slowest replies are the ones that a report must not lose

    def send(self, model: str, body: Body, due: float | None) -> None:
        body = {**self.traffic.vary(body, random.randrange(100_000)), "model": model}
        arrivals: list[Arrival] = []
        try:
            with gevent.Timeout(self.options.request_timeout, TimeoutError("timed out")):
                # Left unentered, this response reports nothing; Locust gets the scheduled time below.
                options = {"headers": dict(self.headers), "stream": self.traffic.streams, "catch_response": True}
                reply: Any = self.client.post(self.traffic.route, json=body, **options)  # type: ignore[arg-type]
                if reply.status_code and self.traffic.streams:
                    arrivals = list(_events(reply))
            if reply.status_code == 200:
                content = [arrival.event for arrival in arrivals] if self.traffic.streams else reply.json()
                error = self.traffic.find_fault(body, content)
            elif reply.status_code:
                error = f"HTTP {reply.status_code}"
            else:
                raise ConnectionError(getattr(reply.error, "original", reply.error))
            model = (reply.headers or {}).get(SUBMISSION_HEADER, model)
        except (OSError, ValueError, HTTPException) as failure:
            error = f"no readable reply: {failure}"
        if due is not None:
            latency_s = time.perf_counter() - due
            pace = _pace(arrivals, due) if arrivals and not error else ()
            samples.append(Sample(model, time.time() - latency_s, 1000 * latency_s, error, *pace))
            details = {"response_time": 1000 * latency_s, "response_length": 0, "exception": error}
            self.environment.events.request.fire(request_type="POST", name=model, **details)


def _events(reply: Any) -> Iterator[Arrival]:
    """Yields each server-sent event as it arrives. Locust's own `iter_lines` waits for a kilobyte at a time."""
    while line := reply._response.readline(b"\n"):
        if line.startswith(b"data: {"):
            yield Arrival(time.perf_counter(), json.loads(line[6:]))


def _pace(arrivals: list[Arrival], due: float) -> tuple[float, float]:
    """Returns the milliseconds to the first token, and between tokens. The first event is sent with the first text."""
    (first, _), (last, final) = arrivals[0], arrivals[-1]
    replies = len({choice["index"] for _, event in arrivals for choice in event["choices"]})
    gaps = max(1, final["usage"]["completion_tokens"] / replies - 1)
    return 1000 * (first - due), 1000 * (last - first) / gaps


@events.test_start.add_listener
def forget_the_last_run(**_: object) -> None:
    samples.clear()
    finished_users.clear()


@events.report_to_master.add_listener
def send_samples(data: dict[str, Any], **_: object) -> None:
    data["samples"], samples[:] = [dataclasses.astuple(sample) for sample in samples], []


@events.worker_report.add_listener
def receive_samples(data: dict[str, Any], **_: object) -> None:
    samples.extend(Sample(*fields) for fields in data["samples"])


@events.quitting.add_listener
def conclude(environment: Any, **_: object) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    options = environment.parsed_options
    if options.samples:
        write_samples(Path(options.samples), samples)
    passed = []
    for model in sorted({sample.model for sample in samples}):
        own = [sample for sample in samples if sample.model == model]
        print(json.dumps({"model": model} | dataclasses.asdict(summarise(own))))
        if options.hand_in:
            passed.append(_hand_in(environment.host or Caller.host, model, own))
    if options.hand_in:  # Locust's own status is 1 after any failure, even one that the SLO allows
        environment.process_exit_code = 0 if passed and all(passed) else 1


def _hand_in(host: str, model: str, own: list[Sample]) -> bool:
    """Returns whether the service took the samples and passed them."""
    times = [{key: getattr(sample, key) for key in ("latency_ms", "ttft_ms", "itl_ms")} for sample in own]
    rounded = [{key: round(ms, 3) for key, ms in found.items() if ms is not None} for found in times]
    body = {"samples": [found | {"error": sample.error} for found, sample in zip(rounded, own, strict=True)]}
    request = urllib.request.Request(
        f"{host.rstrip('/')}/v1/submissions/{urllib.parse.quote(model, safe='')}/checks",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"} | _authorization("SEATRIAL_ADMIN_KEY", "SEATRIAL_API_KEY"),
    )
    try:
        with urllib.request.urlopen(request, timeout=120) as reply:
            check = json.load(reply)["stress"]
    except urllib.error.URLError as error:
        print(f"{model}: the samples were not taken: {error}")
        return False
    print(f"{model}: {check['verdict']}. {check['reason']}")
    return check["verdict"] == "pass"
