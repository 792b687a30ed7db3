"""The real gateway, registry and model in one process. Only Ray's hop between them is left out."""

import asyncio
import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from conf.load import flatten, load
from conf.schema import ChatSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.folder.source import open_source
from modeling.kinds.chat.loading import load_chat
from modeling.kinds.lookup import load_model, uncached
from registry.artifacts import MANIFEST, file_hash
from registry.stores import Stores
from registry.submission import Status
from serve.control.fleet import Fleet, Service
from serve.gateway.access import Keys
from serve.gateway.app import create_app
from serve.gateway.dispatch import Dispatcher
from serve.policy.routing import Routes
from serve.replica.runner import runner_for
from tests.support import servers, tiny


class Gateway:
    def __init__(self, folder, *overrides, kind="chat"):
        self.fleet = Fleet(Stores.from_environment(), Service("", flatten(load(None, overrides))))
        self.registry, self.folder = self.fleet.registry, folder
        self.kind = source.manifest.kind if (source := open_source(folder)).manifest else kind
        self.model, self._host = self._load(source), None
        self.dispatcher = Dispatcher(self.registry, self._call, self._probe, None)
        self.peers = None
        self.before_answer = lambda id: asyncio.sleep(0)  # a test puts its faults here
        self.frozen, self._tickets = set(), set()  # the submissions that answer no probe

    def _load(self, source):
        return load_model(source, self.kind, uncached())

    def add(self, name="tickets", *overrides, precision="bf16", status=Status.DEPLOYED, **figures):
        id = self.registry.create(str(self.folder), name, precision, load(None, [f"kind={self.kind}", *overrides])).id
        with self.fleet.artifacts.creating(id) as out:
            shutil.copytree(self.folder, out)
        self.registry.update(
            id, artifact_hash=file_hash(out / MANIFEST) if (out / MANIFEST).exists() else "stored", figures=figures
        )
        self.registry.move(id, status, f"The test made it {status}.")
        self.dispatcher.routes = Routes(self.registry.find([Status.DEPLOYED]), None)
        return id

    def metric(self, name, **labels):
        """The sum of the series of that name that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        series = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in series if labels.items() <= sample.labels.items())

    async def _call(self, submission, body, ticket):
        self._tickets.add(ticket)
        await self.before_answer(submission.id)
        self._host = self._host or runner_for(self.model, 512, ThreadPoolExecutor(1))
        async with contextlib.aclosing(self._host.stream(body)) as pieces:
            async for piece in pieces:
                yield piece

    async def _probe(self, submission, timeout_s):
        return [] if submission.id in self.frozen else [self._tickets]

    async def _act(self, action, *arguments):
        submission = await asyncio.to_thread(action, self.fleet, *arguments)
        await self.dispatcher.refresh()
        return submission

    @contextlib.contextmanager
    def serving(self):
        app = create_app(self.fleet, self.dispatcher, Keys.from_environment(), self._act, self.peers)
        with servers.http(app) as self.url, httpx.Client(base_url=self.url, timeout=60) as self.http:
            yield self
        self.model = self._host = None  # the application outlives the test, and a chat model's cache is large


class ChatGateway(Gateway):
    """It serves its model as `bot`, to OpenAI's client."""

    def _load(self, source):
        return load_chat(source, uncached(), ChatSettings(cache_mb=8), CpuBackend())

    @contextlib.contextmanager
    def serving(self):
        with super().serving():
            self.id = self.add("bot", "chat.keep_text=true")
            self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
            yield self

    def ask(self, **options):
        messages = [{"role": "user", "content": tiny.TICKETS[0]["state"]}]
        return self.client.chat.completions.create(**{"model": "bot", "messages": messages, "temperature": 0} | options)
