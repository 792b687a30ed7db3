"""One service with its clients, wired as `seatrial up` wires it."""

import asyncio
import contextlib
import functools
import json
import random
import time

import sqlalchemy as sql

from conf.errors import CheckError
from conf.load import load
from load_tests.report import Sample
from registry.database import AWAY
from registry.store import Registry
from registry.stores import Stores
from registry.tables import metadata
from serve.control import applications, pipeline
from serve.control.fleet import Fleet, Service
from serve.control.steps import Steps
from serve.gateway.dispatch import Dispatcher, Visit
from serve.gateway.wire import ApiError
from tests.simulation.clock import blocking, wait
from tests.simulation.serve import Serve

NAME = "m"


@functools.cache
def settings_of(*overrides):
    return load(None, [f"name={NAME}", "kind=decision", "stress.rate=2", *overrides])


@functools.cache
def service_of(**watch):
    return Service("", {f"watch.{key}": value for key, value in watch.items()})


class World:
    def __init__(self, patch, folder, seed, **watch):
        self.random, self.folder, self.is_database_away = random.Random(seed), folder, False
        self.serve, self.rate, self.replies = Serve(self.random), 0.0, []
        patch.setattr("secrets.token_hex", lambda size: self.random.randbytes(size).hex())
        self.fleet = Fleet(Stores(folder, "sqlite://", str(folder / "artifacts")), service_of(**watch))
        self.registry = self.fleet.registry
        with self.registry.engine.begin() as connection:
            for table in metadata.sorted_tables:
                connection.execute(table.delete())
        self._play_the_database(patch)
        self.dispatcher = Dispatcher(self.registry, self.serve.call, self.serve.probe, None)
        for name, played in {
            "statuses": self.serve.statuses,
            "start": self.serve.start,
            "begin_deletion": self.serve.delete,
            "ask_replicas": lambda *_: [],
            "ask_gateway": self._ask_gateway,
        }.items():
            patch.setattr(applications, name, played)
        patch.setattr(self.fleet.placer, "device_bytes", lambda: None)
        patch.setattr("serve.control.checks.run_locust", lambda *arguments: wait(self._locust(*arguments)))
        patch.setattr("serve.control.checks.write_samples", lambda *_: None)

    def _play_the_database(self, patch):
        """It can be away. Between two writes, a query is answered from memory, which makes a schedule far quicker."""
        engine, find, known = self.registry.engine, Registry.find, {}
        connect, begin = engine.connect, engine.begin

        def reach():
            if self.is_database_away:
                raise sql.exc.OperationalError("", None, ConnectionError("The database is away."))

        def cached(registry, statuses=None, name=None):
            reach()
            if (key := (statuses and tuple(statuses), name)) not in known:
                known[key] = find(registry, *filter(None, [statuses]), name=name)
            return known[key]

        @contextlib.contextmanager
        def writing():
            with begin() as connection:
                yield connection
            known.clear()

        patch.setattr(engine, "connect", lambda: reach() or connect())
        patch.setattr(engine, "begin", writing)
        patch.setattr(Registry, "find", cached)

    def _ask_gateway(self, method, *arguments):
        if method == "refresh":
            return wait(self.dispatcher.refresh())
        return wait(getattr(self.dispatcher.monitor, arguments[0])(*arguments[1:]))

    def start(self):
        steps = Steps(self.fleet, time.time)
        running = steps.reconcile, steps.watch_health, steps.check_on_schedule, steps.advance_rollouts
        for step in running:
            self._spawn(self._repeat(functools.partial(blocking, steps.run, step), steps.pauses_s()[step]))
        self._spawn(self._repeat(self.dispatcher.refresh, 1))
        self._spawn(self._clients())

    def _spawn(self, work):
        asyncio.get_running_loop().create_task(work)

    async def _repeat(self, work, pause_s):
        while True:
            with contextlib.suppress(CheckError, *AWAY):  # anything else is a bug, and fails the schedule
                await work()
            await asyncio.sleep(pause_s)

    async def submit(self, *overrides):
        """Takes a stored model through the rest of its pipeline."""
        id = self.fleet.create(f"model-{self.random.random()}", "bf16", settings_of(*overrides)).id
        (folder := self.folder / "artifacts" / id / "model").mkdir(parents=True)
        (folder / "validation.jsonl").write_text(json.dumps({"state": ""}))
        self.registry.update(id, artifact_hash="stored")
        return await blocking(pipeline.finish, self.fleet, id)

    async def ask(self, model=NAME, is_check=False, timeout_s=60):
        started, error, visit = time.time(), None, Visit(model, "decision", {}, is_check=is_check)
        try:
            async with asyncio.timeout(timeout_s):
                await (await self.dispatcher.answer(visit)).whole()
        except ApiError as refusal:
            error = f"HTTP {refusal.status}"
        except (TimeoutError, *AWAY) as failure:
            error = f"no readable reply: {type(failure).__name__}"
        sample = Sample(
            model if is_check or error else visit.submission.id, started, 1000 * (time.time() - started), error
        )
        if not is_check:
            self.replies.append(sample)
        return sample

    async def _clients(self):
        while True:
            pause_s = self.random.expovariate(self.rate) if self.rate else 1
            await asyncio.sleep(min(1, pause_s))  # the rate may change meanwhile
            if pause_s < 1:
                self._spawn(self.ask())

    async def _locust(self, target, load):
        sent = []
        for _ in range(load.requests):
            sent += [asyncio.create_task(self.ask(model, True, load.timeout_s)) for model in target.models]
            await asyncio.sleep(1 / load.rate)
        return await asyncio.gather(*sent)
