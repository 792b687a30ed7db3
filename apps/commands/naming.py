"""Finds what a command's MODEL names: a folder, a submission's id or name, or a model on the hub."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

from conf.errors import InputError
from conf.load import NAME, flatten, restore
from conf.schema import Settings
from modeling.folder.source import Source, locate, open_source, stored_source
from registry.store import UnknownSubmissionError
from registry.stores import Stores
from registry.submission import Status, Submission

log = logging.getLogger("seatrial")

ITS_OWN = "chat.", "decision."  # the settings that decide how a submission answers


def named_model(model: str, settings: Settings) -> tuple[Callable[[], Source], Settings]:
    """Returns what opens the model on any node, and the settings with a submission's own where they were left open."""
    stores = Stores.from_environment()
    if Path(model).expanduser().exists() or not (submission := _submission(model, stores)):
        return functools.partial(open_source, locate(model), settings.model.revision), settings
    if submission.status == Status.TORNDOWN or not submission.artifact_hash:
        raise InputError(f"{submission.id} is {submission.status}, and has no stored model: name another.")
    if submission.id != model:
        log.info(f"{model} stands for {submission.id}, in {submission.precision.upper()}.")
    given, usual = flatten(settings), flatten(Settings())
    own = {
        key: x
        for key, x in flatten(submission.settings).items()
        if key.startswith(ITS_OWN) and given[key] == usual[key]
    }
    return functools.partial(_fetch, stores, submission), restore(given | own)


def _fetch(stores: Stores, submission: Submission) -> Source:
    return stored_source(stores.artifacts().fetch(submission.id, str(submission.artifact_hash)))


def _submission(model: str, stores: Stores) -> Submission | None:
    """A name stands for one of its stored submissions: a deployed one first, no canary, BF16, and then the newest."""
    if not (os.environ.get("SEATRIAL_REGISTRY") or (stores.home / "registry.db").exists()) or "/" in model:
        return None
    registry = stores.registry()
    try:
        return registry.get(model)
    except UnknownSubmissionError:
        named = registry.find(name=model) if NAME.fullmatch(model) else []

    def rank(s: Submission) -> tuple[object, ...]:
        is_stored = bool(s.artifact_hash) and s.status != Status.TORNDOWN
        return is_stored, s.status == Status.DEPLOYED, not s.is_canary, s.precision == "bf16", s.created_at

    return max(named, key=rank, default=None)
