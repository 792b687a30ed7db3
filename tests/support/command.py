"""Seatrial as a user runs it: a command in a process, with a home and a port of its own."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from load_tests.report import read_samples
from load_tests.runner import LOCUSTFILE
from registry.store import Registry
from tests.support import servers, tiny

BIN = Path(sys.executable).parent
BRIEF_CHECK = "stress.rate=10", "stress.requests=20", "slo.p95_ms=null", "slo.p50_ms=20000", "engine.threads=1"
LOOSE_GATE = "quant.min_agreement=0", "quant.max_kl=10", "quant.calibration_tokens=512"  # the models are random


class Seatrial:
    def __init__(self, folder, program=(BIN / "seatrial",), **environment):
        self.program = program
        self.folder, self.home, self.port = folder, folder / "home", servers.free_port()
        self.environment = os.environ | {"SEATRIAL_HOME": str(self.home)} | environment
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=300)

    def start(self, *arguments):
        command = [*self.program, *map(str, arguments), "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, preexec_fn=interruptible, **pipes)

    def __call__(self, *arguments, status=0):
        process = self.start(*arguments)
        output, self.errors = process.communicate(timeout=900)
        assert process.returncode == status, self.errors
        return json.loads(output)

    @property
    def registry(self):
        return Registry(self.environment.get("SEATRIAL_REGISTRY", f"sqlite:///{self.home}/registry.db"))

    def processes(self, title=""):
        """All that this object's commands have started: they alone have its home in their environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                mine = process.environ().get("SEATRIAL_HOME") == str(self.home)
                if mine and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def replicas(self, id):
        return self.processes(f"seatrial-model-{id}")

    def kill(self):
        """kill -9 for the whole cluster at once."""
        while processes := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(number)

    @contextlib.contextmanager
    def up(self, *overrides):
        try:
            self("up", f"serve.port={self.port}", *overrides)
            yield self
            self("down")
            assert self.processes() == []
        finally:
            self.kill()

    def ask(self, model, **options):
        return self.http.post("/v1/systemone", json=tiny.REQUESTS[0] | {"model": model}, **options)

    def post(self, model, name, kind=None, **settings):
        """Submits over HTTP. In the settings' names, two underscores stand for a dot."""
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        reply = self.http.post(
            "/v1/submissions", json={"model": str(model), "name": name, "kind": kind, "settings": settings}
        )
        assert (reply.status_code, reply.json().get("status")) == (202, "pending"), reply.text
        return reply.json()["id"]

    def act(self, id, action, **settings):
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        return self.http.post(f"/v1/submissions/{id}/{action}", json={"settings": settings}).raise_for_status().json()

    def settled(self, id, leaving="pending"):
        servers.eventually(lambda: self.registry.get(id).status != leaving, 300)
        return self.registry.get(id)

    @contextlib.contextmanager
    def under_load(self, name, rate=5):
        """Plain `locust` for the length of the block. The list then holds its samples."""
        samples, path = [], self.folder / f"load-{name}.jsonl"
        command = [BIN / "locust", "-f", LOCUSTFILE, "--headless", "-u1", "-t600", f"--host={self.url}"]
        command += [f"--model={name}", f"--rate={rate}", f"--samples={path}"]
        with servers.running(command, cwd=self.folder) as locust:
            yield samples
            locust.send_signal(signal.SIGTERM)
            locust.wait(60)
        samples += read_samples(path)
