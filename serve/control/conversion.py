"""The pipeline's one heavy stage: a submitted model becomes a stored artifact."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name

from upath import UPath

from conf.body import Body
from conf.errors import InputError
from conf.kinds import kinds, served_kinds
from conf.schema import Settings
from conf.transfer import download
from load_tests.inputs import check_sizes
from load_tests.traffic.base import traffic_of
from modeling.backends import machine
from modeling.backends.placement import FP4_SHARE, Footprint, Need
from modeling.export.writer import Export
from modeling.folder import lineage
from modeling.folder.gate_rows import GateRow
from modeling.folder.source import BASE, Source, open_source, stored_source
from modeling.kinds.lookup import kind_named, kind_of
from modeling.kinds.samples import Samples, read_samples
from quant.checkpoint import is_fp4
from registry.artifacts import MANIFEST, Artifacts, file_hash, reaching_storage
from registry.figures import Figures
from registry.submission import Submission, SubmissionUpdate


def convert(
    submission: Submission,
    artifacts_url: str,
    allowed: Sequence[str] | None,
    inputs: list[Body] | None,
    rows: list[GateRow] | None = None,
) -> SubmissionUpdate:
    """Returns the changes to the submission. `inputs` replace the model's own samples, and `rows` its gate rows."""
    machine.claim(submission.settings.engine.threads)
    with (
        _local(submission.model, allowed) as (name, folders),
        Artifacts(artifacts_url).creating(submission.id) as out,
        contextlib.ExitStack() as stack,
    ):
        source, settings = open_source(name, allowed=folders), submission.settings
        kind_name = served_kind(source, submission.kind)
        kind = kind_named(kind_name)
        samples = Samples.split(inputs) if inputs else read_samples(source.folder, kind_name)
        shares_base = kind.shares_base(source, settings)
        if settings.engine.name not in kind.engines:
            raise InputError(f"engine.name={settings.engine.name} does not serve models of the kind {kind_name}.")
        check_sizes(kind_name, settings.stress)
        rows = rows or read_quality_data(source, kind_name, settings)

        def open_companion(model: str) -> Source:
            name, folders = stack.enter_context(_local(model, allowed))
            return open_source(name, allowed=folders)

        companions, vary = kind.companions(settings, open_companion), traffic_of(kind_name).vary
        export = Export(source, kind_name, samples, companions, shares_base, vary, settings, rows)
        figures = Figures(lineage=lineage.of(source))
        if submission.precision == "fp4":
            distilled = settings.quant.distilled and str(open_companion(settings.quant.distilled).folder)
            report = export.to_fp4(out, replace(settings.quant, distilled=distilled))
            figures["fidelity"], proof = report.to_json(), report.proof
        else:
            proof = export.to_bf16(out)
        if proof:
            figures["proof"] = asdict(proof)
        figures["size_bytes"] = sum(path.stat().st_size for path in out.rglob("*.safetensors"))
        figures["footprint"] = asdict(kind.footprint(stored_source(out)))
        if shares_base:
            figures["shared_base"] = _base_hash(out)
        return {"kind": kind_name, "artifact_hash": file_hash(out / MANIFEST), "figures": figures}


def estimate(submission: Submission, allowed: Sequence[str] | None) -> tuple[Need, Footprint | None]:
    """Returns what `convert` needs of a GPU, and about what it will store. That is None where replicas are shared."""
    with _local(submission.model, allowed) as (name, folders):
        source = open_source(name, allowed=folders)
        kind = kind_named(served_kind(source, submission.kind))
        dense, shares_base = kind.footprint(source), kind.shares_base(source, submission.settings)
        if is_fp4(source.network):  # it is held against its dense form
            dense = replace(dense, weight_bytes=int(dense.weight_bytes / FP4_SHARE))
    to_fp4 = submission.precision == "fp4"
    stored = replace(dense, weight_bytes=int(dense.weight_bytes * FP4_SHARE)) if to_fp4 else dense
    return dense.conversion(f"converting {submission.id}", to_fp4), None if shares_base else stored


def read_quality_data(source: Source, kind: str, settings: Settings) -> list[GateRow]:
    if not settings.quality.data:
        return []
    if not (reader := kinds()[kind].gate_reader):
        raise InputError(f"quality.data does not apply to the kind {kind}, which has no measure on labelled rows.")
    return resolve_name(reader)(source, settings)


def _base_hash(folder: Path) -> str:
    files = json.loads((folder / MANIFEST).read_bytes())["files"]
    of_base = {name: digest for name, digest in files.items() if name.startswith(f"{BASE}/")}
    return hashlib.sha256(json.dumps(of_base).encode()).hexdigest()


def served_kind(source: Source, stated: str | None) -> str:
    if (kind := kind_of(source, stated)) not in served_kinds():
        raise InputError(f"A {kind} model has no route of its own: name it in a chat model's chat.reward.")
    return kind


@contextlib.contextmanager
def _local(model: str, allowed: Sequence[str] | None) -> Iterator[tuple[str, Sequence[str] | None]]:
    if "://" not in model:
        yield model, allowed
        return
    with tempfile.TemporaryDirectory() as scratch:
        with reaching_storage():
            download(UPath(model), Path(scratch))
        if not any(Path(scratch).iterdir()):
            raise InputError(f"There is no model folder {model}.")
        yield scratch, allowed and [*allowed, scratch]
