"""A replica that holds one submission's model."""

import contextlib

from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.replica.base import BaseReplica
from serve.replica.loading import load
from serve.replica.runner import ModelRunner


class Replica(BaseReplica):
    async def __init__(self, submission: Submission, artifacts_url: str) -> None:  # type: ignore[misc]
        self._start_computing(submission.settings.engine.threads)
        compute = self._compute
        model = await compute.run(load, submission, Artifacts(artifacts_url), compute)
        self._runner = ModelRunner(
            model, submission.settings.serve.batch_tokens or compute.backend.batch_tokens, compute
        )

    def _using(self, submission: Submission | None) -> contextlib.nullcontext[ModelRunner]:
        return contextlib.nullcontext(self._runner)

    def check_health(self) -> None:
        super().check_health()
        self._runner.check_health()
