"""A replica that holds one submission's model."""

import contextlib
import gc

from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.replica.base import BaseReplica
from serve.replica.loading import load, warm_up
from serve.replica.runner import ModelRunner, runner_for


class Replica(BaseReplica):
    async def __init__(self, submission: Submission, artifacts_url: str) -> None:  # type: ignore[misc]
        self._start_computing(submission.settings.engine.threads, submission.application)
        compute = self._compute
        model, source = await compute.run(load, submission, Artifacts(artifacts_url), compute)
        self._runner = runner_for(
            model, submission.settings.serve.batch_tokens or compute.backend.batch_tokens, compute
        )
        await warm_up(self._runner, source)
        gc.freeze()  # or each full collection walks all of torch and transformers, in the middle of a request

    def _using(self, submission: Submission | None) -> contextlib.nullcontext[ModelRunner]:
        return contextlib.nullcontext(self._runner)

    def check_health(self) -> None:
        super().check_health()
        self._runner.check_health()
