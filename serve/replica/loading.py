"""Loads a submission's stored model. Its imports come late, so that only a replica pays for torch."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

from conf.errors import CheckError, InputError
from conf.schema import EngineSettings
from registry.artifacts import Artifacts
from registry.submission import Submission
from serve.replica.compute import ComputeThread
from serve.replica.runner import ModelRunner

if TYPE_CHECKING:
    from modeling.folder.source import Source
    from modeling.kinds.base import Model, SharedWeights


def load(submission: Submission, artifacts: Artifacts, compute: ComputeThread) -> tuple[Model, Source]:
    from modeling.kinds.lookup import kind_named

    source = fetch(submission, artifacts)
    assert source.manifest
    model = kind_named(source.manifest.kind).serve(source, submission.settings, compute.backend)
    return model, source


def empty_base(kind: str, engine: EngineSettings, compute: ComputeThread) -> SharedWeights:
    from modeling.kinds.lookup import kind_named

    base = kind_named(kind).shared_base(engine, compute.backend)
    gc.freeze()
    return base


def fetch(submission: Submission, artifacts: Artifacts) -> Source:
    from modeling.folder.source import stored_source

    assert submission.artifact_hash
    return stored_source(artifacts.fetch(submission.id, submission.artifact_hash))


async def warm_up(runner: ModelRunner, source: Source) -> None:
    """Answers one recorded request, so that a model that cannot answer never starts."""
    assert source.manifest
    await runner.prepare()
    if isinstance(error := await runner.infer(source.manifest.examples[0]["input"]), InputError):
        raise CheckError(f"It refuses its own sample request: {error}.")
