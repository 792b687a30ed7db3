"""The pipeline's one heavy stage: a submitted model becomes a stored artifact."""

import contextlib
import copy
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from upath import UPath

from conf.errors import InputError
from conf.transfer import download
from load_tests.traffic import TRAFFIC
from modeling import machine
from modeling.chat.shared import check_shareable
from modeling.export import Export
from modeling.kinds import KINDS, kind_of
from modeling.placement import FP4_SHARE, Need
from modeling.samples import Samples, read_samples
from modeling.source import BASE, Source, open_source, stored_source
from quant.checkpoint import is_fp4
from registry.artifacts import MANIFEST, Artifacts, file_hash
from registry.submission import Submission


def convert(
    submission: Submission,
    artifacts_url: str,
    allowed: Sequence[str] | None,
    inputs: list[dict[str, Any]] | None,
) -> dict[str, Any]:
    """Returns the changes to the submission. `inputs` replace the model's own samples."""
    machine.claim(submission.settings.engine.threads)
    with (
        _local(submission.model, allowed) as (name, folders),
        Artifacts(artifacts_url).creating(submission.id) as out,
        contextlib.ExitStack() as stack,
    ):
        source = open_source(name, allowed=folders)
        kind = served_kind(source, submission.kind)
        samples = Samples.split(inputs) if inputs else read_samples(source.folder, kind)
        if shares_base := kind == "chat" and submission.settings.chat.share_base:
            check_shareable(source)
        companions, activations = _companions(submission, kind, allowed, stack), submission.settings.engine.activations
        export = Export(source, kind, samples, companions, shares_base, TRAFFIC[kind].vary, activations)
        figures: dict[str, Any] = {}
        if submission.precision == "fp4":
            figures["fidelity"] = export.to_fp4(out, submission.settings.quant)
        else:
            export.to_bf16(out)
        figures["size_bytes"] = sum(path.stat().st_size for path in out.rglob("*.safetensors"))
        figures["footprint"] = asdict(KINDS[kind].footprint(stored_source(out)))
        if shares_base:
            figures["shared_base"] = _base_hash(out)
        return {"kind": kind, "artifact_hash": file_hash(out / MANIFEST), "figures": figures}


def need(submission: Submission, allowed: Sequence[str] | None) -> Need:
    """Returns what `convert` needs of a GPU."""
    with _local(submission.model, allowed) as (name, folders):
        source = open_source(name, allowed=folders)
        footprint = KINDS[served_kind(source, submission.kind)].footprint(source)
        if is_fp4(source.network):  # it is held against its dense form
            footprint = replace(footprint, weight_bytes=int(footprint.weight_bytes / FP4_SHARE))
    return footprint.conversion(f"converting {submission.id}", to_fp4=submission.precision == "fp4")


def _base_hash(folder: Path) -> str:
    files = json.loads((folder / MANIFEST).read_bytes())["files"]
    of_base = {name: digest for name, digest in files.items() if name.startswith(f"{BASE}/")}
    return hashlib.sha256(json.dumps(of_base).encode()).hexdigest()


def served_kind(source: Source, stated: str | None) -> str:
    if (kind := kind_of(source, stated)) not in TRAFFIC:
        raise InputError(f"A {kind} model has no route of its own: name it in a chat model's chat.reward.")
    return kind


def _companions(
    submission: Submission, kind: str, allowed: Sequence[str] | None, stack: contextlib.ExitStack
) -> Callable[[Path], None]:
    settings = copy.deepcopy(submission.settings)
    if settings.chat.reward:
        settings.chat.reward, allowed = stack.enter_context(_local(settings.chat.reward, allowed))
    return KINDS[kind].companions(settings, allowed)


@contextlib.contextmanager
def _local(model: str, allowed: Sequence[str] | None) -> Iterator[tuple[str, Sequence[str] | None]]:
    if "://" not in model:
        yield model, allowed
        return
    with tempfile.TemporaryDirectory() as scratch:
        download(UPath(model), Path(scratch))
        if not any(Path(scratch).iterdir()):
            raise InputError(f"There is no model folder {model}.")
        yield scratch, allowed and [*allowed, scratch]
