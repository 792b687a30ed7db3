"""Finds a Ray cluster for a command: the one it runs in, the one from `seatrial up`, or one of its own."""

import contextlib
import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock

from apps.cluster.head import MARK, kill_leftovers
from conf.errors import CheckError, InputError
from conf.home import home
from conf.progress import heartbeat

ROOT = Path(__file__).parents[2]  # holds our packages, in a checkout and in site-packages alike
START_TIMEOUT_S = 180

# Ray reads these when it is imported, so no module that this one imports may import Ray.
_EMBEDDED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address 127.0.0.1
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",  # or it starts a Python process for each logical CPU
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # or Ray's own daemons interrupt a replica, whose other threads then wait too
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",  # these two timers tick ten times a second by default
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SPT_NOENV": "1",  # process titles must not overwrite the environment by which `kill_leftovers` knows its own
}


@dataclass(frozen=True)
class Head:
    pid: int
    started: float
    address: str
    jobs_url: str | None
    scratch: str

    def process(self) -> psutil.Process | None:
        """Returns the head's process, or None once it has ended, even if its pid is in use again."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(process.create_time() - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def stop(self) -> None:
        if process := self.process():
            process.terminate()
            deadline = time.monotonic() + 20
            while self.process() and time.monotonic() < deadline:
                time.sleep(0.05)
        kill_leftovers(self.scratch)


def token_file() -> Path:
    return home() / "ray_token"


def has_address() -> bool:
    """Returns whether the command was pointed at a cluster, or runs inside one as a job."""
    return bool(os.environ.get("RAY_ADDRESS"))


def service() -> Head | None:
    """Returns the cluster from `seatrial up`, if it runs."""
    head = _read(home() / "cluster.json")
    return head if head and head.process() else None


def starting_alone() -> FileLock:
    """Returns the lock for starting the service. Two commands that both find no service must not both start one."""
    return FileLock(home() / "cluster.lock")


def start_service(jobs_port: int | None = None) -> None:
    stop_service()  # what a crash left
    _start(home() / "cluster.json", home() / "cluster.log", ends_with_parent=False, jobs_port=jobs_port)


def stop_service() -> None:
    if head := _read(home() / "cluster.json"):
        head.stop()
        (home() / "cluster.json").unlink(missing_ok=True)


def prepare() -> None:
    """Sets what Ray reads at import. Every command calls it first."""
    os.environ["SEATRIAL_HOME"] = str(home())
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    head = service()
    # Ray gives a job the address of whichever cluster it finds on the machine, so ours goes by its mark.
    ours = head and (
        os.environ.get(MARK) == head.scratch or os.environ.get("RAY_ADDRESS") in (head.address, head.jobs_url)
    )
    if ours or not has_address():
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ |= _EMBEDDED | {"RAY_AUTH_TOKEN_PATH": str(token_file())}
        if head:
            os.environ["RAY_ADDRESS"] = head.address


@contextlib.contextmanager
def connected() -> Iterator[bool]:
    """Connects Ray for the length of the block. Yields whether the cluster will outlive the command."""
    with contextlib.ExitStack() as stack:
        address = os.environ.get("RAY_ADDRESS") or ((head := service()) and head.address)
        lasting = bool(address)
        if not address:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            head, process = _start(folder / "cluster.json", folder / "cluster.log", ends_with_parent=True)
            stack.enter_context(process)
            stack.callback(head.stop)
            address = head.address
        import ray

        # Workers import from the driver's folder. A user's own train.py or serve.py must not hide ours.
        with contextlib.chdir(ROOT):
            try:
                ray.init(address, namespace="seatrial", log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"No Ray cluster answers at {address}: check RAY_ADDRESS. {error}") from None
        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has replaced ours
        yield lasting


def _read(path: Path) -> Head | None:
    try:
        return Head(**json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None


@heartbeat("Starting a Ray cluster on this machine")
def _start(
    state_file: Path, log_file: Path, ends_with_parent: bool, jobs_port: int | None = None
) -> tuple[Head, subprocess.Popen[bytes]]:
    home().mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), open(token_file(), "x", opener=_private) as file:
        file.write(secrets.token_hex(32))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])  # for jobs
    command = [sys.executable, "-m", "apps.cluster.head", str(state_file)]
    if ends_with_parent:
        command.append("--end-with-parent")
    if jobs_port:
        command.append(f"--jobs-port={jobs_port}")
    with log_file.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PATH": path},
            stdin=subprocess.PIPE if ends_with_parent else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C reaches the command, which then stops the cluster in order
        )
    deadline = time.monotonic() + START_TIMEOUT_S
    try:
        while not (head := _read(state_file)):
            if process.poll() is not None or time.monotonic() > deadline:
                raise CheckError(f"Ray did not start:\n{log_file.read_text(errors='replace')[-2000:]}")
            time.sleep(0.05)
    except BaseException:
        process.terminate()
        process.wait()
        raise
    return head, process


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
