"""The answers so far, in a file beside the output, so that a job that was killed goes on where it stood."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from conf.errors import InputError
from train.predict.worker import Outcome

log = logging.getLogger("seatrial")


class Journal:
    """Its first line tells the model, the file and the settings. Each later one is a row's outcome."""

    def __init__(self, path: Path, identity: str) -> None:
        self._path, self.rows, size = path, 0, 0
        first = json.dumps({"format_version": 1, "identity": identity}).encode() + b"\n"
        with path.open("a+b") as file:
            file.seek(0)
            if (stored := file.readline()) == first:
                size = len(first)
                for line in file:
                    if line.endswith(b"\n") and b"\0" not in line:
                        self.rows, size = self.rows + 1, size + len(line)
                    else:  # a crash has cut it
                        break
            elif stored:
                log.warning("The unfinished answers were for another model, file or settings: starting again.")
            file.truncate(size)
            file.write(b"" if size else first)

    def add(self, outcomes: Iterable[Outcome]) -> None:
        lines = [json.dumps(outcome).encode() + b"\n" for outcome in outcomes]
        with self._path.open("ab") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        self.rows += len(lines)

    def __iter__(self) -> Iterator[Outcome]:
        with self._path.open("rb") as file:
            file.readline()
            yield from map(json.loads, file)


@contextlib.contextmanager
def journal_for(out: Path, identity: str) -> Iterator[Journal]:
    """Yields the journal, and removes it once the block has ended well."""
    path, lock = out.with_name(f"{out.name}.partial"), out.with_name(f".{out.name}.lock")
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another command is writing {out}: wait for it, or name another file.") from None
    with held:
        yield Journal(path, identity)
        path.unlink()
        lock.unlink(missing_ok=True)
