"""`python -m benchmarks.soak URL`: ten minutes of Locust on one deployed name of each kind, on a service of your own.

Meanwhile each name in turn gets a new submission of its model, which takes a share of the traffic and is torn down.
"""

import argparse
import itertools
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

from benchmarks import servers
from load_tests.report import read_samples, summarise
from load_tests.runner import LOCUSTFILE

SECONDS, STAY_S = 600, 20
RATES = {"decision": 1.0, "chat": 0.5, "image": 1.0}
GUEST = {"stress.requests": 20, "slo.p95_ms": None, "rollout.steps": 1, "rollout.step_s": 5}


def visit(http: httpx.Client, host: dict[str, Any], settings: dict[str, Any]) -> None:
    body = {"model": host["model"], "name": host["name"], "kind": host["kind"], "settings": settings}
    route = http.post("/v1/submissions", json=body).raise_for_status().headers["Location"]
    while (guest := http.get(route).json())["status"] == "pending":
        time.sleep(1)
    time.sleep(STAY_S)
    http.post(f"{route}/teardown").raise_for_status()
    time.sleep(5)
    print(
        f"{guest['id']} was {guest['status']}, and is gone: {servers.resident_mib(str(http.base_url)):,.0f} MiB",
        flush=True,
    )


def soak(url: str, threads: int | None, pace: float) -> None:
    settings = GUEST | {"engine.threads": threads, "stress.rate": pace}
    with httpx.Client(base_url=url, timeout=300) as http, tempfile.TemporaryDirectory() as scratch:
        hosts = {s["kind"]: s for s in http.get("/v1/submissions?status=deployed").json()["submissions"]}
        print(f"At the start: {servers.resident_mib(url):,.0f} MiB", flush=True)
        loads = []
        for kind, rate in RATES.items():
            command = [servers.BIN / "locust", "-f", LOCUSTFILE, "--headless", f"--host={url}", f"--kind={kind}"]
            command += [f"--model={hosts[kind]['name']}", f"--rate={pace * rate}"]
            command += [f"--requests={SECONDS * pace * rate:.0f}"]
            line = [*map(str, command), f"--samples={scratch}/{kind}"]
            loads.append(subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        for kind in itertools.takewhile(lambda _: any(load.poll() is None for load in loads), itertools.cycle(RATES)):
            visit(http, hosts[kind], settings)
        for kind in RATES:
            report = summarise(samples := read_samples(Path(scratch, kind)))
            print(f"{kind}, from {len({sample.model for sample in samples})} submissions: {report} {report.errors}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--threads", type=int, help="engine.threads of new submissions; deploy the names with it too")
    parser.add_argument("--pace", type=float, default=1, help="a factor on every rate, for a slower machine")
    soak(**vars(parser.parse_args()))
