"""Lets one command at a time train into a run's folder."""

import _thread
import contextlib
import logging
import threading
import time
from collections.abc import Iterator

import filelock
from upath import UPath

from conf.errors import InputError
from train.run.folder import RunFolder

log = logging.getLogger("seatrial")

TTL_S = 30.0  # on S3, the lock of a command that was killed lasts this long


@contextlib.contextmanager
def only_trainer(run: RunFolder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock((run / ".lock").path, timeout=0) if run.is_local else _leased(run))
        except (filelock.Timeout, FileExistsError):
            killed = "" if run.is_local else f" If it was killed, its lock ends within {TTL_S:g} seconds."
            problem = f"Another command is training in {run.location}: wait for it, or set a new out."
            raise InputError(problem + killed) from None
        yield


@contextlib.contextmanager
def _leased(run: RunFolder) -> Iterator[None]:
    """Holds a lock on object storage, or raises FileExistsError.

    Each holder creates the next numbered object, which of two racing commands only one can, and keeps writing into
    it when its term ends.
    """
    locks = run / ".locks"
    newest = max((int(key.rpartition("/")[2]) for key in locks.fs.find(locks.path)), default=0)
    if newest and float((locks / str(newest)).read_text()) > time.time():
        raise FileExistsError
    mine, successor, released = locks / str(newest + 1), locks / str(newest + 2), threading.Event()
    try:
        mine.fs.pipe_file(mine.path, _end_of_term(), mode="create")
    except OSError:
        if mine.exists():  # s3fs recognises only Amazon's own words for this refusal
            raise FileExistsError from None
        raise
    (keeper := threading.Thread(target=_keep, args=[mine, successor, released], daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        keeper.join()
        mine.write_text("0")


def _keep(mine: UPath, successor: UPath, released: threading.Event) -> None:
    while not released.wait(TTL_S / 6):
        with contextlib.suppress(Exception):  # the storage may be away for a moment, whatever its client raises
            if successor.exists():
                log.error("This command paused for too long, and another has taken over its run.")
                _thread.interrupt_main()
                return
            mine.write_bytes(_end_of_term())


def _end_of_term() -> bytes:
    return str(time.time() + TTL_S).encode()
