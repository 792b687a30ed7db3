"""The Serve deployment that repeats the supervisor's steps. Only this file has their threads and their clock."""

import asyncio
import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Callable

from conf.logs import keep_log
from registry.database import AWAY
from registry.lease import LeaseLostError, check_leases, lease
from registry.stores import Stores
from registry.submission import Submission
from serve.control.fleet import Action, Fleet, Service
from serve.control.steps import Step, Steps

log = logging.getLogger("seatrial")


TERM_S = 8.0  # of the lease of the one supervisor that decides


class Supervisor:
    """Each step has a thread of its own, so that a long pipeline never holds up a rollback.

    Of several supervisors on one registry, each keeps its own cluster's replicas running, and one decides all else.
    """

    def __init__(self, stores: Stores, service: Service) -> None:
        keep_log(stores.home, "supervisor")
        self._fleet, self._ended = Fleet(stores, service), threading.Event()
        self.decides = False
        steps = Steps(self._fleet, time.time)
        _in_thread(_repeat, steps, steps.reconcile, self._ended)
        _in_thread(self._lead_when_possible)

    def __del__(self) -> None:
        self._ended.set()

    async def act(self, action: Action, *arguments: object) -> Submission:
        """Does something to the fleet for the gateway. It goes on if the client leaves."""
        return await asyncio.to_thread(action, self._fleet, *arguments)

    def _lead_when_possible(self) -> None:
        while not self._ended.is_set():
            trying = lease(self._fleet.registry.engine, "supervisor", wait=False, ttl_s=TERM_S)
            with contextlib.suppress(LeaseLostError, *AWAY), trying as held:
                if held:
                    self._lead()
            self._ended.wait(0.5)

    def _lead(self) -> None:
        """The steps' threads inherit the lease, so that their writes are refused once another holds it."""
        log.info("This supervisor now decides.")
        self.decides = True
        steps, deposed = Steps(self._fleet, time.time), threading.Event()
        for step in steps.pauses_s().keys() - {steps.reconcile}:
            _in_thread(_repeat, steps, step, deposed)
        try:
            while not self._ended.wait(TERM_S / 4):
                with contextlib.suppress(*AWAY):
                    check_leases()
        finally:
            deposed.set()
            self.decides = False


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=contextvars.copy_context().run, args=(work, *arguments), daemon=True).start()


def _repeat(steps: Steps, step: Step, until: threading.Event) -> None:
    while not until.is_set():
        try:
            steps.run(step)
        except Exception:  # the database or a node may be away for a while
            log.exception("A duty of the supervisor failed, and will be tried again.")
        until.wait(steps.pauses_s()[step])
