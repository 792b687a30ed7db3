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
from load_tests.report import Sample
from registry.stores import Stores
from registry.submission import Submission
from serve.control.applications import PREFIX, SUPERVISOR
from serve.control.fleet import Fleet, Service
from serve.gateway.access import Keys
from serve.gateway.app import create_app
from serve.gateway.dispatch import Dispatcher, ReplicaLostError
from serve.ray_api import LateIngress
from serve.replica.runner import PieceOrError

log = logging.getLogger("seatrial")

REFRESH_S = 1.0  # a change of status is also pushed, by whoever makes it


class Gateway(LateIngress):
    async def __init__(self, stores: Stores, service: Service, keys: Keys) -> None:  # type: ignore[misc]
        self._fleet, self._keys = Fleet(stores, service), keys
        self._dispatcher = Dispatcher(self._fleet.registry, self._call, service.settings.serve.default_model)
        self._handles: dict[str, DeploymentHandle] = {}
        self._following = asyncio.create_task(self._follow_registry())
        gc.freeze()

    def build_app(self) -> FastAPI:
        return create_app(self._fleet, self._dispatcher, self._keys, self._act)

    async def service(self) -> Service:
        return self._fleet.service

    async def refresh(self) -> None:
        await self._dispatcher.refresh()

    async def live_samples(self, ids: list[str], since: float) -> list[list[Sample]]:
        return [self._dispatcher.live_samples(id, since) for id in ids]

    async def _follow_registry(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_S)
            try:
                await self.refresh()
            except Exception:  # the routes last read keep serving while the database is away
                log.exception("The registry could not be read.")

    async def _handle(self, application: str) -> DeploymentHandle:
        if application not in self._handles:
            self._handles[application] = await asyncio.to_thread(serve.get_app_handle, application)
        return self._handles[application]

    async def _call(self, submission: Submission, body: Body) -> AsyncGenerator[PieceOrError, None]:
        try:
            handle = await self._handle(PREFIX + submission.application)
            arguments = (body, submission) if submission.shares_base else (body,)
            if not body.get("stream"):
                yield await handle.infer.remote(*arguments)
                return
            pieces = handle.options(method_name="stream", stream=True).remote(*arguments)
            try:
                async for piece in pieces:
                    yield piece
            except (GeneratorExit, asyncio.CancelledError):
                pieces.cancel()
                raise
        except (RayActorError, RayServeException) as error:
            raise ReplicaLostError from error

    async def _act(self, method: str, *arguments: object) -> Submission:
        try:
            return await (await self._handle(SUPERVISOR)).act.remote(method, *arguments)
        except RayTaskError as error:
            raise error.cause from None
        except RayServeException:
            raise InputError("This gateway only lives for one command: start the service with `seatrial up`.") from None
