"""The process that owns the embedded Ray cluster. When it ends, so does every process that it started.

With --end-with-parent it also ends when its standard input closes, which happens however the command that started it
dies.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from conf.home import home
from conf.logs import folder_in
from serve.ray_api import start_local_head

MARK = "SEATRIAL_CLUSTER"  # in the environment of each of the cluster's processes: its scratch folder
LOGICAL_CPUS = 64  # only a scheduling limit: workers and replicas set their own thread counts
RAYS_LOGS, RAYS_LOG_BYTES = ("serve/controller_*.log", "serve/proxy_*.log", "raylet.*", "gcs_server.*"), 1 << 20
OBJECT_STORE_BYTES = 256 << 20  # requests and replies are small, and weights travel as files


def kill_leftovers(scratch: str) -> None:
    """Ends whatever is left of the cluster that used `scratch`, and no other process."""
    while leftovers := [process for process in psutil.process_iter() if _belongs(process, scratch)]:
        for process in leftovers:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(leftovers, timeout=0.2)
    with contextlib.suppress(OSError):
        _keep_rays_logs(Path(scratch))
    shutil.rmtree(scratch, ignore_errors=True)


def _keep_rays_logs(scratch: Path) -> None:
    """Keeps the end of what Ray itself wrote about the cluster that ended last."""
    logs, kept = scratch / "session_latest" / "logs", folder_in(home()) / "ray"
    if logs.is_dir():
        shutil.rmtree(kept, ignore_errors=True)
        kept.mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in RAYS_LOGS for path in logs.glob(pattern)):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - RAYS_LOG_BYTES))
                (kept / path.name).write_bytes(file.read())


def _belongs(process: psutil.Process, scratch: str) -> bool:
    try:
        return process.pid != os.getpid() and process.environ().get(MARK) == scratch
    except psutil.Error:
        return False


def _stand_in_home(folder: Path) -> Path:
    """Makes a home folder for Ray, which asks the cloud metadata addresses where it runs unless one file is in HOME.

    It has that file, and links to all that is in the real one, so that workers find the user's caches and credentials.
    """
    folder.mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with contextlib.suppress(OSError):  # a service account may have no home
        for entry in Path.home().iterdir():
            if not (folder / entry.name).exists():
                (folder / entry.name).symlink_to(entry)
    return folder


def _plain_python(link: Path) -> str:
    """Returns a path to this Python that needs no quotes.

    Ray puts this path into a shell command unquoted, so one with a space goes through a link to its environment.
    """
    if shlex.quote(sys.executable) == sys.executable:
        return sys.executable
    link.symlink_to(environment := Path(sys.executable).parents[1])
    return str(link / Path(sys.executable).relative_to(environment))


def _end_with_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main(state_file: Path, ends_with_parent: bool, jobs_port: int | None) -> None:
    # Not under TMPDIR, which may be long: the paths of Ray's sockets must fit in 107 bytes.
    scratch = tempfile.mkdtemp(prefix="seatrial-", dir="/tmp")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ |= {MARK: scratch, "HOME": str(_stand_in_home(Path(scratch) / "home"))}
    sys.executable = _plain_python(Path(scratch) / "python")
    if ends_with_parent:
        threading.Thread(target=_end_with_input, daemon=True).start()

    def end(*_: object) -> None:
        family = psutil.Process().children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=5)
        kill_leftovers(scratch)
        state_file.unlink(missing_ok=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, end)
    try:
        # A single command has no use for the job API.
        head = start_local_head(scratch, LOGICAL_CPUS, OBJECT_STORE_BYTES, not ends_with_parent, jobs_port)
        signal.signal(signal.SIGTERM, end)  # Ray has put its own handler in place of this one
        state = {
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "address": head.address,
            "jobs_url": head.jobs_url,
            "scratch": scratch,
        }
        (partial := state_file.with_suffix(".partial")).write_text(json.dumps(state))
        partial.replace(state_file)
        threading.Event().wait()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        end()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("state_file", type=Path)
    parser.add_argument("--end-with-parent", action="store_true")
    parser.add_argument("--jobs-port", type=int)
    main(*vars(parser.parse_args()).values())
