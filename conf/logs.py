"""The logs in `SEATRIAL_HOME/logs`. Each process has a file of its own, so that rotating it needs no lock."""

import contextlib
import faulthandler
import logging
import os
import re
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

FILE_BYTES = 2 << 20  # a process keeps its present file and the one before
TOTAL_BYTES, MOST_FILES = 64 << 20, 1000  # beyond these, the files that were written longest ago are removed
COMMAND = "command"  # the source that has a terminal, where Ray and a crash already speak
STAMPED = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z ")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a request's text must not steer the reader's terminal


def folder_in(home: Path) -> Path:
    return home / "logs"


def _stamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _File(RotatingFileHandler):
    def __init__(self, path: Path, source: str) -> None:
        super().__init__(path, maxBytes=FILE_BYTES, backupCount=1, encoding="utf-8", delay=True, errors="replace")
        self._source, self._folder = source, path.parent

    def format(self, record: logging.LogRecord) -> str:
        """Begins each line of a traceback alike, so that lines can be sorted and picked one by one."""
        start = f"{_stamp(record.created)} {record.levelname} {self._source}: "
        return "\n".join(start + line for line in super().format(record).splitlines())

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            if not Path(self.baseFilename).exists():  # it is new, or another process has made room
                self._folder.mkdir(parents=True, exist_ok=True)
                self._reopen()
            super().emit(record)

    def doRollover(self) -> None:
        super().doRollover()
        self._reopen()

    def _reopen(self) -> None:
        make_room(self._folder)
        if self.stream:
            self.stream.close()
        self.stream = self._open()
        if self._source != COMMAND:
            faulthandler.enable(self.stream)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk must not also fill the terminal."""


def keep_log(home: Path, source: str) -> None:
    """From now on, stores what Seatrial logs in this process, Ray Serve's warnings, and the stack of a crash."""
    ours = logging.getLogger("seatrial")
    if not any(isinstance(handler, _File) for handler in ours.handlers):
        handler = _File(folder_in(home) / f"{source}.{os.getpid()}-{secrets.token_hex(2)}.log", source)
        ours.setLevel(logging.DEBUG)
        ours.addHandler(handler)
        if source != COMMAND:
            # Below warnings, Serve has a line for each request and probe.
            handler.addFilter(lambda record: record.name == ours.name or record.levelno >= logging.WARNING)
            logging.getLogger("ray.serve").addHandler(handler)
            ours.debug(f"Started as process {os.getpid()}.")


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Returns them newest first."""
    found = []
    for path in folder.glob("*.log*"):
        with contextlib.suppress(FileNotFoundError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda item: -item[1].st_mtime)


def make_room(folder: Path) -> None:
    total = 0
    for count, (path, status) in enumerate(_files(folder), 1):
        if (total := total + status.st_size) > TOTAL_BYTES or count >= MOST_FILES:
            path.unlink(missing_ok=True)


class Reader:
    """Gives the lines that are new since its last call, in the order of their times."""

    def __init__(self, home: Path, subjects: tuple[str, ...] = ()) -> None:
        """With `subjects`, it only gives the lines that hold one of them."""
        self._folder, self._subjects = folder_in(home), subjects
        self._read: dict[tuple[int, str], int] = {}  # bytes, by what stays the same when a file is rotated

    def __call__(self) -> list[str]:
        lines = [line for path, status in reversed(_files(self._folder)) for line in self._new_lines(path, status)]
        chosen = (x for x in lines if not self._subjects or any(subject in x for subject in self._subjects))
        return sorted(chosen, key=lambda line: line.partition(" ")[0])

    def _new_lines(self, path: Path, status: os.stat_result) -> Iterator[str]:
        key = status.st_ino, path.name.removesuffix(".1")
        if (offset := self._read.get(key, 0)) == status.st_size:
            return
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            offset = file.seek(offset if offset < status.st_size else 0)
            whole, newline, _ = file.read().rpartition(b"\n")
            self._read[key] = offset + len(whole + newline)
            crash = f"{_stamp(status.st_mtime)} CRITICAL {key[1].rsplit('.', 2)[0]}: "  # its stack has no stamps
            for line in filter(None, CONTROL.sub("?", whole.decode(errors="replace")).split("\n")):
                yield line if STAMPED.match(line) else crash + line
