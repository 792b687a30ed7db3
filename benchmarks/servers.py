"""Seatrial and its peers, each on loopback for the length of a block."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

BIN = Path(sys.executable).parent
OPEN_GATES = "quant.min_agreement=0", "quant.max_kl=1e9", "slo.p95_ms=null", "stress.requests=20"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def resident_mib(url: str) -> float:
    """Of the cluster that listens at `url`."""
    listener = next(c.pid for c in psutil.net_connections() if c.status == "LISTEN" and url.endswith(f":{c.laddr[1]}"))
    head = next(parent for parent in psutil.Process(listener).parents() if "apps.cluster.head" in parent.cmdline())
    return sum(process.memory_full_info().uss for process in head.children(recursive=True)) / 2**20


@contextlib.contextmanager
def peer(*command: str | Path) -> Iterator[str]:
    """Yields the URL of a server that takes --host and --port, and answers /health."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], env=offline, **quiet) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def environment(home: str) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("SEATRIAL", "RAY"))}
    return inherited | {"SEATRIAL_HOME": home}


def run(home: str, *arguments: str) -> Any:
    """Runs a command with that home, and returns its JSON."""
    return json.loads(subprocess.check_output([str(BIN / "seatrial"), *arguments, "--json"], env=environment(home)))


@contextlib.contextmanager
def service() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yields the URL of a service of its own, and a function that runs a command there and returns its JSON."""
    with tempfile.TemporaryDirectory() as home:
        command = functools.partial(run, home)
        try:
            yield command("up", f"serve.port={free_port()}", "watch.period_s=null")["url"], command
        finally:
            command("down")


@contextlib.contextmanager
def seatrial(model: str, *overrides: str) -> Iterator[str]:
    """Yields the URL of a service of its own, with `model` deployed as `bench`."""
    with service() as (url, command):
        command("submit", model, "name=bench", *OPEN_GATES, *overrides)
        yield url
