"""Runs the locustfile as a process: importing Locust would patch all of this one with gevent."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conf.errors import CheckError
from conf.schema import StressSettings
from load_tests.report import Sample, read_samples

LOCUSTFILE = Path(__file__).with_name("locustfile.py")


@dataclass(frozen=True)
class Target:
    url: str
    kind: str
    models: Sequence[str]  # each gets the whole rate, in the same window
    inputs: bytes  # JSON Lines of requests
    secret: str


def run_locust(target: Target, settings: StressSettings) -> list[Sample]:
    assert settings.rate
    with tempfile.TemporaryDirectory() as scratch:
        inputs, samples = Path(scratch) / "inputs.jsonl", Path(scratch) / "samples.jsonl"
        inputs.write_bytes(target.inputs)
        longest_s = settings.requests / settings.rate + (settings.warmup * len(target.models) + 1) * settings.timeout_s
        options = {
            "locustfile": LOCUSTFILE,
            "host": target.url,
            "users": 1,
            "run-time": int(longest_s) + 30,
            "kind": target.kind,
            "model": ",".join(target.models),
            "rate": settings.rate,
            "requests": settings.requests,
            "warmup": settings.warmup,
            "request-timeout": settings.timeout_s,
            "inputs": inputs,
            "samples": samples,
        }
        environment = {key: value for key, value in os.environ.items() if not key.startswith("LOCUST_")}
        import_path = os.pathsep.join(filter(None, [str(LOCUSTFILE.parents[1]), os.environ.get("PYTHONPATH")]))
        result = subprocess.run(
            [sys.executable, "-m", "locust", "--headless", "--only-summary"]
            + [f"--{name}={value}" for name, value in options.items()],
            cwd=scratch,  # away from any locust.conf of the user's
            env=environment | {"SEATRIAL_CHECK_SECRET": target.secret, "PYTHONPATH": import_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        found = read_samples(samples) if samples.exists() else []
    if len(found) != settings.requests * len(target.models):
        raise CheckError(f"Locust ended after {len(found)} requests: {result.stderr.strip()[-500:]}")
    return found
