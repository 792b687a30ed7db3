"""The Serve deployment that repeats the supervisor's steps. Only this file has their threads and their clock."""

import asyncio
import logging
import threading
import time

from registry.stores import Stores
from registry.submission import Submission
from serve.control.fleet import Action, Fleet, Service
from serve.control.steps import Step, Steps

log = logging.getLogger("seatrial")


class Supervisor:
    """Each step has a thread of its own, so that a long pipeline never holds up a rollback."""

    def __init__(self, stores: Stores, service: Service) -> None:
        self._fleet = Fleet(stores, service)
        self._steps = Steps(self._fleet, time.time)
        for step, pause_s in self._steps.pauses_s().items():
            threading.Thread(target=self._repeat, args=(step, pause_s), daemon=True).start()

    async def act(self, action: Action, *arguments: object) -> Submission:
        """Does something to the fleet for the gateway. It goes on if the client leaves."""
        return await asyncio.to_thread(action, self._fleet, *arguments)

    def _repeat(self, step: Step, pause_s: float) -> None:
        while True:
            try:
                self._steps.run(step)
            except Exception:  # the database or a node may be away for a while
                log.exception("A duty of the supervisor failed, and will be tried again.")
            time.sleep(pause_s)
