"""A replica that holds one submission's model."""

from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.replica.loading import load
from serve.replica.runner import ComputeThread, ModelRunner


class Replica(ModelRunner):
    async def __init__(self, submission: Submission, artifacts_url: str) -> None:  # type: ignore[misc]
        self._compute = compute = ComputeThread(submission.settings.engine.threads)
        model = await compute.run(load, submission, Artifacts(artifacts_url), compute)
        super().__init__(model, submission.settings.serve.batch_tokens or compute.backend.batch_tokens, compute)

    async def shortcuts(self, submission: Submission) -> dict[str, str]:
        return self._compute.backend.shortcuts.report
