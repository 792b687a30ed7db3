"""Starts `vllm serve` on loopback, so that it never outlives this process."""

import asyncio
import contextlib
import logging
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

import aiohttp

from conf.errors import CheckError

log = logging.getLogger("seatrial")

PROGRAM, OPTIONS = "SEATRIAL_VLLM", "SEATRIAL_VLLM_OPTIONS"  # only the environment may name what is run
MODEL_NAME = "model"
MEMORY_SHARE = 0.9  # of the replica's share of a GPU; vLLM's own count leaves some of its memory out
HEALTH_TIMEOUT_S = 5
# The shell becomes vLLM, and leaves a watcher that reads from a pipe which only this process holds open.
# However this process ends, the pipe closes, and the watcher kills the whole group with vLLM's workers.
WATCHED = 'exec 3<&0; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def command(folder: Path, port: int, gpus: float) -> list[str]:
    """The operator's options come before ours, and so cannot change where it listens."""
    if not (program := shutil.which(os.environ.get(PROGRAM, ""))):
        raise CheckError(f"engine.name=vllm needs {PROGRAM} on each node: the path of `vllm` in its own environment.")
    defaults = ["--max-model-len", "auto"]
    if gpus:
        defaults += ["--gpu-memory-utilization", f"{MEMORY_SHARE * min(1, gpus):.3f}"]
    fixed = ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", MODEL_NAME]
    fixed += ["--tensor-parallel-size", str(max(1, int(gpus))), "--generation-config", "vllm"]
    fixed += ["--structured-outputs-config", '{"backend": "guidance"}']
    fixed += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    return [program, "serve", str(folder), *defaults, *shlex.split(os.environ.get(OPTIONS, "")), *fixed]


def environment(key: str) -> dict[str, str]:
    """Returns ours without the service's keys and Python's paths, and with all reports and downloads turned off."""
    own = "SEATRIAL_", "RAY_", "AWS_", "PYTHONPATH", "PYTHONHOME", "OMP_NUM_THREADS", "GOMP_SPINCOUNT"
    quiet = dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    return inherited | quiet | {"VLLM_API_KEY": key, "VLLM_HOST_IP": "127.0.0.1"}


class VllmProcess:
    def __init__(self, folder: Path, gpus: float) -> None:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        key, self._last_lines = secrets.token_hex(16), deque[str](maxlen=200)
        self._child = subprocess.Popen(
            ["sh", "-c", WATCHED, "sh", *command(folder, port, gpus)],
            env=environment(key),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._logging = threading.Thread(target=self._log, daemon=True)
        self._logging.start()
        self.http = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {key}"},
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # it may close an idle one as we reuse it
            timeout=aiohttp.ClientTimeout(),  # the gateway has the limit
            read_bufsize=1 << 24,  # one event holds the log-probabilities of a whole prompt
        )

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    async def started(self) -> None:
        """Returns once it answers. `serve.start_timeout_s` limits that from outside."""
        while not await self.is_healthy():
            if self.has_ended:
                self.kill()
                errors = [line for line in self._last_lines if "Error: " in line] or [*self._last_lines][-1:]
                cause = f" It said: {errors[0][-400:]}" if errors else ""  # later errors follow from the first
                raise CheckError(f"vLLM ended with the status {self._child.returncode} as it started.{cause}")
            await asyncio.sleep(0.2)

    async def is_healthy(self) -> bool:
        """Its route answers 503 once the engine behind its server has died."""
        try:
            async with self.http.get("/health", timeout=aiohttp.ClientTimeout(HEALTH_TIMEOUT_S)) as response:
                return response.ok and not self.has_ended
        except (aiohttp.ClientError, TimeoutError):
            return False

    def kill(self) -> None:
        """Ends it with all its workers, and passes on the last that they wrote."""
        assert self._child.stdin
        if not self._child.stdin.closed:
            with contextlib.suppress(ProcessLookupError):  # the watcher keeps the group's number from being reused
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.stdin.close()
        self._logging.join(1)

    def _log(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                self._last_lines.append(line.strip())
                print(f"vllm: {line}", end="", file=sys.stderr)
                log.debug(f"vllm: {line.rstrip()}")
