"""Plays Ray Serve: applications of one replica each, which start, queue requests, crash, hang and are replaced."""

import asyncio
import time
from dataclasses import dataclass
from types import SimpleNamespace

from modeling.kinds.request import Piece
from registry.artifacts import STORAGE_AWAY
from serve.control.applications import GATEWAY, PREFIX, SUPERVISOR
from serve.gateway.dispatch import ReplicaLostError

SERVICE_S = 0.2  # of a healthy replica, for one request
HEALTH_CHECK_S = 35  # until Serve replaces a frozen replica


@dataclass
class Defects:
    """Holds what is wrong with a submission itself. It outlasts its replicas."""

    slowdown: float = 1
    raises: bool = False
    cannot_start: bool = False
    after_each_start: str | None = None  # "crash" or "freeze"


class Replica:
    def __init__(self, application):
        self.application, self.tickets, self.frozen_until = application, set(), 0
        self.turn, self.died = asyncio.Lock(), asyncio.get_running_loop().create_future()

    def crash(self):
        if not self.died.done():
            self.died.set_result(None)

    def freeze(self, seconds=1e9):
        self.frozen_until = time.time() + seconds
        if seconds > HEALTH_CHECK_S:
            asyncio.get_running_loop().call_later(HEALTH_CHECK_S, self.crash)

    async def work(self, seconds):
        while seconds > 1e-6 and not self.died.done():
            await asyncio.wait([self.died], timeout=seconds)
            seconds = self.frozen_until - time.time()
        if self.died.done():
            raise ReplicaLostError

    async def infer(self, ticket):
        serve, defects = self.application.serve, self.application.defects
        self.tickets.add(ticket)
        try:
            async with self.turn:
                await self.work(
                    SERVICE_S * defects.slowdown * serve.node_slowdown * serve.random.lognormvariate(0, 0.25)
                )
        finally:
            self.tickets.discard(ticket)
        if defects.raises:
            raise RuntimeError("The model broke.")
        return Piece()


class Application:
    def __init__(self, serve, defects):
        self.serve, self.defects, self.replica = serve, defects, None
        self.status, self.message = "DEPLOYING", ""
        self.task = asyncio.get_running_loop().create_task(self._keep_a_replica())

    async def _keep_a_replica(self):
        failures = 0
        while self.status != "DEPLOY_FAILED":
            await asyncio.sleep(self.serve.random.uniform(5, 20))
            if self.serve.is_storage_away or self.defects.cannot_start:
                cause = STORAGE_AWAY if self.serve.is_storage_away else "A file is missing."
                self.message, failures = f"A replica failed to start.\n{cause}", failures + 1
                if self.status == "DEPLOYING" and failures == 2:
                    self.status = "DEPLOY_FAILED"
                continue
            self.replica, self.status, self.message = Replica(self), "RUNNING", ""
            if fault := self.defects.after_each_start:
                asyncio.get_running_loop().call_later(self.serve.random.uniform(0, 3), getattr(self.replica, fault))
            await asyncio.shield(self.replica.died)
            self.replica, self.status = None, "UNHEALTHY"


class Serve:
    def __init__(self, random):
        self.random, self.applications, self.defects = random, {}, {}
        self.node_slowdown, self.is_storage_away = 1, False

    def replicas(self, *ids):
        return [app.replica for id, app in self.applications.items() if app.replica and (id in ids or not ids)]

    def start(self, submission, *_):
        self.applications[submission.id] = Application(self, self.defects.setdefault(submission.id, Defects()))

    def delete(self, name):
        application = self.applications.pop(name.removeprefix(PREFIX))
        application.task.cancel()
        if application.replica:
            application.replica.crash()

    def statuses(self):
        def overview(status, message=""):
            deployment = SimpleNamespace(message=message)
            return SimpleNamespace(status=SimpleNamespace(value=status), message="", deployments={"": deployment})

        found = {PREFIX + id: overview(app.status, app.message) for id, app in self.applications.items()}
        return found | dict.fromkeys((GATEWAY, SUPERVISOR), overview("RUNNING"))

    async def call(self, submission, body, ticket):
        while not (replicas := self.replicas(submission.id)):  # Serve's router waits for a replica for ever
            await asyncio.sleep(1)
        yield await replicas[0].infer(ticket)

    async def probe(self, submission, timeout_s):
        for replica in self.replicas(submission.id):
            if (frozen_s := replica.frozen_until - time.time()) > 0:
                await asyncio.sleep(min(frozen_s, timeout_s))
            if frozen_s < timeout_s and not replica.died.done():
                return [set(replica.tickets)]
        return []
