"""`seatrial logs`."""

import contextlib
import time

from apps.result import Result
from conf.errors import InputError
from conf.home import home
from conf.logs import Reader

POLL_S = 0.5


def show(id: str | None, most: int, follow: bool) -> Result:
    read = Reader(home(), _subjects(id) if id else ())
    lines = read()[-most:]
    if not follow:
        return Result({"lines": lines}, lines or ["Nothing has been logged."])
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        new = lines
        while True:
            if new:
                print(*new, sep="\n", flush=True)
            time.sleep(POLL_S)
            lines = [*lines, *(new := read())][-most:]
    return Result({"lines": lines}, [])


def _subjects(id: str) -> tuple[str, ...]:
    """Takes a submission's id, or a name, which stands for all its submissions."""
    from registry.stores import Stores

    if not (found := [s for s in Stores.from_environment().registry().find() if id in (s.id, s.name)]):
        raise InputError(f"There is no submission {id!r}: `seatrial status` lists their ids.")
    return tuple({subject for submission in found for subject in (submission.id, submission.application)})
