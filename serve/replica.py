"""A replica: one loaded model behind a batcher."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from conf.errors import InputError
from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.batching import Batcher


class Replica:
    async def __init__(self, submission: Submission, artifacts_url: str) -> None:  # type: ignore[misc]
        # The model lives on one thread, since OpenMP keeps a team for each thread that computes.
        self._compute, self._tokenizer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._model = await asyncio.wrap_future(self._compute.submit(_load, submission, Artifacts(artifacts_url)))
        self._batcher = Batcher(self._model.run, submission.settings.serve.batch_tokens, self._compute)

    async def infer(self, body: dict[str, Any]) -> dict[str, Any] | InputError:
        """A request's own fault is returned, not raised, so that Serve neither logs nor counts it."""
        try:
            encoded = await asyncio.wrap_future(self._tokenizer.submit(self._model.encode, body))
        except InputError as error:
            return error
        return await self._batcher.submit(encoded, encoded.tokens)

    def check_health(self) -> None:
        self._batcher.check_health()


def _load(submission: Submission, artifacts: Artifacts) -> Any:
    # Imported here: the gateway and the command line import this module, and have no use for torch.
    from modeling import machine
    from modeling.kinds import load_model
    from modeling.source import stored_source

    assert submission.artifact_hash
    machine.claim(submission.settings.engine.threads)
    source = stored_source(artifacts.fetch(submission.id, submission.artifact_hash))
    assert source.manifest
    model = load_model(source, source.manifest.kind, submission.settings.engine)
    model.run([model.encode(source.manifest.examples[0]["input"])])  # a model that cannot answer never starts
    machine.pin_threads()
    gc.freeze()  # or each full collection walks all of torch and transformers, in the middle of a request
    return model
