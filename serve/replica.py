"""A replica: one loaded model behind a batcher."""

import asyncio
import gc
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any

from conf.errors import InputError
from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.batching import Batcher
from serve.streaming import Streamer

# Of a reply. A request's own fault is returned, not raised, so that Serve neither logs nor counts it.
Piece = dict[str, Any] | InputError


class Host:
    """A model that answers requests. It computes on `compute` alone, since OpenMP keeps a team for each thread."""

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
        compute = ThreadPoolExecutor(1)
        model = await asyncio.wrap_future(compute.submit(_load, submission, Artifacts(artifacts_url)))
        super().__init__(model, submission.settings.serve.batch_tokens, compute)


# Models are imported late: the gateway and the command line import this module, and have no use for torch.


def _load(submission: Submission, artifacts: Artifacts) -> Any:
    from modeling import machine
    from modeling.kinds import KINDS
    from modeling.network import default_device

    machine.claim(submission.settings.engine.threads)
    source = fetch(submission, artifacts)
    model = KINDS[source.manifest.kind].serve(source, submission.settings, default_device())
    warm_up(model, source)
    gc.freeze()  # or each full collection walks all of torch and transformers, in the middle of a request
    return model


def fetch(submission: Submission, artifacts: Artifacts) -> Any:
    from modeling.source import stored_source

    assert submission.artifact_hash
    return stored_source(artifacts.fetch(submission.id, submission.artifact_hash))


def warm_up(model: Any, source: Any) -> None:
    """A model that cannot answer never starts."""
    from modeling import machine

    model.run([model.encode(source.manifest.examples[0]["input"])])
    machine.pin_threads()
