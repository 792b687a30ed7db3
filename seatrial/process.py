"""Runs Seatrial's commands in a process of their own.

There they can import Seatrial's `train` beside a user's train.py, and set up Ray, signals and threads without
changing a notebook's kernel.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from seatrial.errors import CheckError, InputError

Settings = Mapping[str, object]  # by dotted key, as `seatrial settings` lists them
Location = str | os.PathLike[str]
Json = dict[str, Any]

STOP_S = 60
# A notebook's kernel sets FORCE_COLOR, and each frame of a progress bar would become a line.
PLAIN_TEXT = {"PYTHONIOENCODING": "utf-8", "TTY_COMPATIBLE": "0"}


def overrides(settings: Settings | None) -> list[str]:
    def text(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(str, value))}]"
        return "null" if value is None else str(value)

    return [f"{key}={text(value)}" for key, value in (settings or {}).items()]


def operand(location: Location) -> str:
    """Returns a path or a name in a form that cannot be taken for an option or a setting."""
    return str(Path(name).absolute()) if re.match(r"-|[\w.]+=", name := os.fspath(location)) else name


class Command:
    def __init__(self, *arguments: str) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "seatrial", *arguments],  # -P keeps the user's folder off the import path
            env=os.environ | PLAIN_TEXT,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # an interrupt reaches it once, through `stop`
        )
        self._last_lines: deque[str] = deque(maxlen=20)
        self._relay = threading.Thread(target=self._show_progress, daemon=True)
        self._relay.start()

    def _show_progress(self) -> None:
        """A notebook shows what is written to `sys.stderr`, and not what a child process writes."""
        for line in self.process.stderr or ():
            self._last_lines.append(line)
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write(line)

    def send(self, value: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` then says why it has ended
            print(json.dumps(value, default=str), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        """Returns its next line of JSON. Raises the error that it reports or ends with."""
        assert self.process.stdout
        reply = json.loads(line) if (line := self.process.stdout.readline()) else {"error": None}
        if not (isinstance(reply, dict) and "error" in reply):
            return reply
        status = self.finish()
        message = reply["error"] or f"Seatrial ended with status {status}:\n{''.join(self._last_lines)}"
        raise (InputError if status == 2 else CheckError)(message)

    def finish(self) -> int:
        """Closes its input, and returns its exit status."""
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        status = self.process.wait()
        self._relay.join(1)
        self.process.stdout.close()
        return status

    def stop(self) -> None:
        """Does what Ctrl-C does to a command, which then ends its cluster."""
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_S)
        self.process.kill()
        self.finish()

    @contextlib.contextmanager
    def stopped_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop()
            raise


def call(arguments: Sequence[str]) -> tuple[Json, int]:
    """Returns what the command prints with --json, and its exit status."""
    command = Command(*arguments, "--json")
    with command.stopped_if_interrupted():
        return command.receive(), command.finish()
