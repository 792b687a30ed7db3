"""The gateway as a Serve deployment: the only part of it that knows Ray."""

import asyncio
import gc
import logging
from collections.abc import AsyncGenerator

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from conf.body import Body
from conf.errors import InputError
from conf.logs import keep_log
from registry.stores import Stores
from registry.submission import Submission
from serve.control.applications import GATEWAY, PREFIX, SUPERVISOR
from serve.control.fleet import Action, Fleet, Service
from serve.gateway.access import Keys
from serve.gateway.app import create_app
from serve.gateway.dispatch import Dispatcher, ReplicaLostError
from serve.gateway.peers import Peers
from serve.ray_api import LateIngress, call_each_replica
from serve.replica.runner import PieceOrError

log = logging.getLogger("seatrial")

REFRESH_S = 1.0  # a change of status is also pushed, by whoever makes it


class Gateway(LateIngress):
    async def __init__(self, stores: Stores, service: Service, keys: Keys) -> None:  # type: ignore[misc]
        keep_log(stores.home, "gateway")
        self._fleet, self._keys = Fleet(stores, service), keys
        self._dispatcher = Dispatcher(
            self._fleet.registry, self._call, self._probe, service.settings.serve.default_model
        )
        self._handles: dict[str, DeploymentHandle] = {}
        self._peers = Peers(self._dispatcher, self._broadcast if service.settings.serve.gateways > 1 else None)
        self._following = asyncio.create_task(self._follow_registry())
        gc.freeze()

    def build_app(self) -> FastAPI:
        return create_app(self._fleet, self._dispatcher, self._keys, self._act, self._peers)

    async def service(self) -> Service:
        return self._fleet.service

    async def refresh(self) -> None:
        await self._peers.everywhere("refresh")

    async def ask_monitor(self, method: str, *arguments: object) -> object:
        return await self._peers.ask_monitors(method, *arguments)

    async def as_peer(self, method: str, arguments: tuple[object, ...]) -> object:
        return await getattr(self._peers, method)(*arguments)

    async def _broadcast(self, timeout_s: float, method: str, arguments: tuple[object, ...]) -> list[object]:
        try:
            return await call_each_replica(await self._handle(GATEWAY), "as_peer", timeout_s, method, arguments)
        except (RayActorError, RayServeException):  # they are still starting, or one has just ended
            return []

    async def _follow_registry(self) -> None:
        while True:
            try:
                await self._peers.sync()
                await self._dispatcher.refresh()
            except Exception:  # the routes last read keep serving while the database is away
                log.exception("The registry could not be read.")
            await asyncio.sleep(REFRESH_S)

    async def _handle(self, application: str) -> DeploymentHandle:
        if application not in self._handles:
            self._handles[application] = await asyncio.to_thread(serve.get_app_handle, application)
        return self._handles[application]

    async def _call(self, submission: Submission, body: Body, ticket: int) -> AsyncGenerator[PieceOrError, None]:
        try:
            handle = await self._handle(PREFIX + submission.application)
            method = handle.options(method_name="stream", stream=True) if body.get("stream") else handle.infer
            reply = method.remote(body, submission if submission.shares_base else None, ticket)
            try:
                if body.get("stream"):
                    async for piece in reply:
                        yield piece
                else:
                    yield await reply
            except (GeneratorExit, asyncio.CancelledError):
                reply.cancel()
                raise
        except (RayActorError, RayServeException) as error:
            raise ReplicaLostError from error

    async def _probe(self, submission: Submission, timeout_s: float) -> list[set[int]]:
        try:
            answers = await call_each_replica(await self._handle(PREFIX + submission.application), "probe", timeout_s)
        except RayServeException:  # it has no application, or no replica
            return []
        return [tickets for tickets in answers if tickets is not None]

    async def _act(self, action: Action, *arguments: object) -> Submission:
        try:
            return await (await self._handle(SUPERVISOR)).act.remote(action, *arguments)
        except RayTaskError as error:
            raise error.cause from None
        except RayServeException:
            raise InputError("This gateway only lives for one command: start the service with `seatrial up`.") from None
