"""A replica: one loaded model behind a batcher."""

import asyncio
import functools
import gc
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from typing import Any

from conf.errors import InputError
from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.batching import Batcher
from serve.streaming import Streamer

# Of a reply. A request's own fault is returned, not raised, so that Serve neither logs nor counts it.
Piece = dict[str, Any] | InputError


class Compute(ThreadPoolExecutor):
    """The one thread on which a replica computes, since OpenMP keeps a team for each thread."""

    def __init__(self, threads: int | None) -> None:
        super().__init__(1)
        self._wanted_threads = threads

    @functools.cached_property
    def backend(self) -> Any:
        """It is made by the first piece of work, on that thread."""
        from modeling import machine
        from modeling.backends.select import default_backend

        machine.claim(self._wanted_threads)
        (backend := default_backend()).share_threads(self._wanted_threads)
        return backend

    def submit(self, work: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        def announced() -> Any:
            with self.backend.working():
                return work(*arguments)

        return super().submit(announced)


class Host:
    """A model that answers requests. It computes on `compute` alone."""

    def __init__(self, model: Any, batch_tokens: int, compute: ThreadPoolExecutor) -> None:
        self._model, self._tokenizer = model, ThreadPoolExecutor(1)
        generates = hasattr(model, "engine")
        self.scheduler = Streamer(model, compute) if generates else Batcher(model.run, batch_tokens, compute)

    async def stream(self, body: dict[str, Any]) -> AsyncGenerator[Piece, None]:
        try:
            encoded = await asyncio.wrap_future(self._tokenizer.submit(self._model.encode, body))
        except InputError as error:
            yield error
            return
        async with aclosing(self.scheduler.pieces(encoded)) as pieces:
            async for piece in pieces:
                yield piece

    async def infer(self, body: dict[str, Any]) -> Piece:
        """For a request that is not streamed, and so has one piece."""
        [piece] = [piece async for piece in self.stream(body)]
        return piece

    def check_health(self) -> None:
        if self.scheduler.task.done():
            raise RuntimeError("The batch loop has ended.")


class Replica(Host):
    async def __init__(self, submission: Submission, artifacts_url: str) -> None:  # type: ignore[misc]
        self._compute = compute = Compute(submission.settings.engine.threads)
        model = await asyncio.wrap_future(compute.submit(_load, submission, Artifacts(artifacts_url), compute))
        super().__init__(model, submission.settings.serve.batch_tokens or compute.backend.batch_tokens, compute)

    async def shortcuts(self, submission: Submission) -> dict[str, str]:
        return self._compute.backend.shortcuts.report


# Models are imported late: the gateway and the command line import this module, and have no use for torch.


def _load(submission: Submission, artifacts: Artifacts, compute: Compute) -> Any:
    from modeling.kinds import KINDS

    source = fetch(submission, artifacts)
    model = KINDS[source.manifest.kind].serve(source, submission.settings, compute.backend)
    warm_up(model, source)
    gc.freeze()  # or each full collection walks all of torch and transformers, in the middle of a request
    return model


def fetch(submission: Submission, artifacts: Artifacts) -> Any:
    from modeling.source import stored_source

    assert submission.artifact_hash
    return stored_source(artifacts.fetch(submission.id, submission.artifact_hash))


def warm_up(model: Any, source: Any) -> None:
    """A model that cannot answer never starts."""
    model.run([model.encode(source.manifest.examples[0]["input"])])
