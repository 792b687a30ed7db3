"""Tells the user that a long step, which has no count to show, is still going."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("seatrial")

EVERY_S = 20


@contextmanager
def heartbeat(step: str, announce: bool = True) -> Iterator[None]:
    done, started = threading.Event(), time.monotonic()

    def beat() -> None:
        while not done.wait(EVERY_S):
            log.info(f"{step}: {time.monotonic() - started:.0f} s so far.")

    if announce:
        log.info(f"{step}.")
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()
