"""Writes the self-contained BF16 and FP4 folders that replicas load."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from conf.errors import CheckError, InputError
from conf.kinds import kinds
from conf.schema import EngineSettings, QuantSettings, Settings
from modeling.backends.select import default_backend
from modeling.export import gate
from modeling.export.reload import record_examples
from modeling.export.report import GateReport, KeptDense, Quantization
from modeling.folder import gate_rows, lineage
from modeling.folder.gate_rows import GateRow
from modeling.folder.manifest import FILE, Manifest
from modeling.folder.source import BASE, Source, open_source, stored_source
from modeling.kinds.base import Encoded, Fidelity, Kind, Model
from modeling.kinds.lookup import in_batches, kind_named, load_model, outputs, uncached
from modeling.kinds.proof import Proof, prove_folder
from modeling.kinds.samples import Samples, passages, shipped_samples
from quant import checkpoint
from quant.layers import StoredFP4, linears, shape_of
from quant.nvfp4 import FP4Weight
from quant.quantize import dense_layers, quantize

HELD_OUT = 64  # most calibration samples set aside to choose a method; the gate's samples play no part in that
WORST_BLOCKS = 4

log = logging.getLogger("seatrial")


@dataclass(frozen=True)
class Quantized:
    weights: dict[str, FP4Weight]  # by layer; empty where none may go back to BF16
    details: Quantization | None

    def within(self, blocks: list[str]) -> dict[str, FP4Weight]:
        prefixes = tuple(f"{block}." for block in blocks)
        return {name: weight for name, weight in self.weights.items() if name.startswith(prefixes)}


@dataclass(frozen=True)
class Export:
    """Writes one model into a self-contained folder."""

    source: Source
    kind: str
    samples: Samples
    add_companions: Callable[[Path], None] = lambda folder: None
    base_apart: bool = False  # the base gets a folder of its own, which is the same whatever the adapter
    vary: gate.Vary | None = None  # gives the gate more requests than the samples hold
    settings: Settings = field(default_factory=Settings)  # those that the model will be served with
    own_gate_rows: Sequence[GateRow] = ()  # they replace those of the source

    def to_bf16(self, out: Path) -> Proof | None:
        with _new_folder(out) as folder:
            if self.base_apart:
                self._base(folder)._write_bf16(folder / BASE)
                proof = self._prove_as_written(folder)
            else:
                proof = self._write_bf16(folder)
            self._seal(folder)
        return proof

    def to_fp4(self, out: Path, settings: QuantSettings) -> GateReport:
        """Writes the FP4 folder. If the model fails the gate, it raises CheckError and leaves no `out`."""
        with _new_folder(out) as folder:
            if self.base_apart:  # its FP4 form must be the same for every adapter, so no block is kept for this one
                (weights := folder.parent / "scratch" / BASE).mkdir(parents=True)
                details = self._base(folder)._write_fp4(weights, settings)[1].details
                weights.replace(folder / BASE)
                self._write_bf16(folder.parent / "bf16")
                dense, quantized = self._load(folder.parent / "bf16"), Quantized({}, details)
            else:
                dense, quantized = self._write_fp4(folder, settings)
            report = self._pass_gate(dense, quantized, folder, settings)
            del dense
            self._kind.refit(lambda: self._load(folder), self.samples.validation, folder)
            report = replace(report, proof=self._prove_as_written(folder))
            self._seal(folder)
        return report

    def _pass_gate(self, dense: Model, quantized: Quantized, folder: Path, settings: QuantSettings) -> GateReport:
        """Runs the gate. Where the model in `folder` falls short, it is written again with its worst blocks in BF16."""

        def measure() -> Fidelity:
            return gate.measure(self._kind, dense, self._load(folder), self.samples.validation, self.vary, settings)

        if not (fidelity := measure()).breaches(settings):
            return GateReport(fidelity, quantized.details)
        harm = gate.harm_by_block(
            self._kind, dense, self._load(folder), self.samples.calibration or self.samples.validation
        )
        sizes = {block: sum(w.packed.numel() for w in quantized.within([block]).values()) for block in harm}
        first, kept = fidelity, list[str]()
        for share in (settings.max_dense_share / 2, settings.max_dense_share):
            if (worst := gate.worst_within(harm, sizes, share)) in ([], kept):
                continue
            log.info(f"FP4 falls short, with {fidelity}. Trying again with {len(worst)} blocks in BF16.")
            kept, layers = worst, quantized.within(worst)
            shutil.rmtree(folder)
            source = stored_source(folder.parent / "bf16")
            rest = {name: weight for name, weight in quantized.weights.items() if name not in layers}
            self._kind.write(source, self._kind.stored(source), rest, folder)
            if not (fidelity := measure()).breaches(settings):
                kept_share = sum(sizes[block] for block in kept) / sum(sizes.values())
                assert quantized.details
                reasons = quantized.details.dense_layers | dict.fromkeys(kept, "the gate failed with it in FP4")
                details = replace(quantized.details, dense_layers=reasons)
                return GateReport(fidelity, details, KeptDense(kept, kept_share, first))
        may_distil = kinds()[self.kind].distiller and quantized.weights and settings.method != "distil"
        offer = " quant.method=distil trains the FP4 weights to stay nearer, and takes longer." if may_distil else ""
        raise CheckError(_explain(fidelity, settings, harm, kept) + offer)

    @property
    def _kind(self) -> Kind:
        return kind_named(self.kind)

    def _write_bf16(self, folder: Path) -> Proof | None:
        """Writes the merged model, and holds it against the source as its own library computes that."""
        distance, dense = self._kind.distance(self.source, self.settings), self._kind.dense(self.source)
        # A model in BF16 may keep some tensors in FP32, such as a router's biases.
        is_narrow = next(dense.parameters()).dtype == torch.bfloat16
        self._kind.write(self.source, dense if is_narrow else dense.bfloat16(), {}, folder)
        del dense
        return prove_folder(self._kind, folder, distance, self.settings)

    def _prove_as_written(self, folder: Path) -> Proof | None:
        """Holds the folder against what its own library makes of the same folder."""
        proof = prove_folder(
            self._kind, folder, self._kind.distance(stored_source(folder), self.settings), self.settings
        )
        if self.base_apart and proof and proof.plain_because:
            raise InputError(
                f"The model cannot share its base, since {proof.plain_because}: set chat.share_base=false."
            )
        return proof

    def _base(self, folder: Path) -> "Export":
        """Writes all that is not the base to `folder`. The base is calibrated on the text that ships with Seatrial."""
        self.source.copy_adapter(folder)
        self.source.copy_tokenizer(folder)
        return Export(replace(self.source, folder=self.source.weights), self.kind, shipped_samples(self.kind))

    def _write_fp4(self, folder: Path, settings: QuantSettings) -> tuple[Model, Quantized]:
        """Returns the BF16 model, and how the FP4 one was made. It uses the parent of `folder` as scratch."""
        self._write_bf16(dense_folder := folder.parent / "bf16")
        dense = self._load(dense_folder)
        if checkpoint.is_fp4(self.source.network):
            self._kind.copy(self.source, folder)
            return dense, Quantized({}, None)
        if settings.method == "distil":
            return dense, self._take_distilled(stored_source(dense_folder), folder, settings)
        return dense, self._quantize(dense, stored_source(dense_folder), folder, settings)

    def _take_distilled(self, source: Source, folder: Path, settings: QuantSettings) -> Quantized:
        """Takes only the FP4 matrices of the distilling run. All else is the source's, as the gate's BF16 model is."""
        if not settings.distilled:
            raise InputError("quant.method=distil needs training: use a command, or name a run with quant.distilled.")
        stored = linears(self._kind.stored(distilled := open_source(settings.distilled)))
        weights = {name: layer.fp4 for name, layer in stored.items() if isinstance(layer, StoredFP4)}
        hf_model, unstorable = self._kind.quantizable(source)
        left_dense, own = dense_layers(hf_model, settings.keep_dense, unstorable), linears(hf_model)
        if not weights or any(name not in own or shape_of(own[name]) != x.shape for name, x in weights.items()):
            raise InputError(f"quant.distilled={settings.distilled} is not an FP4 form of this model: distil it anew.")
        weights = {name: weight for name, weight in weights.items() if name not in left_dense}
        self._kind.write(source, self._kind.stored(source), weights, folder)
        tokens = lineage.of(distilled).get("settings", {}).get("distil.calibration_tokens")
        return Quantized(weights, Quantization("distil", {}, tokens if isinstance(tokens, int) else 0, left_dense))

    def _quantize(self, dense: Model, source: Source, folder: Path, settings: QuantSettings) -> Quantized:
        kind, backend = self._kind, default_backend()
        methods = ["gptq", "search"] if settings.method == "auto" else [settings.method]
        count = min(HELD_OUT, len(self.samples.calibration) // 5) if methods[1:] else 0
        held_out = self.samples.calibration[:count] or self.samples.calibration
        chosen = _first(map(dense.encode, self.samples.calibration[count:]), settings.calibration_tokens)
        chosen += _first(kind.as_plain_text(self.source, dense, passages()), settings.calibration_tokens)
        tokens = sum(encoded.tokens for batch in chosen for encoded in batch)

        hf_model, unstorable = kind.quantizable(source)
        left_dense = dense_layers(hf_model, settings.keep_dense, unstorable)
        hessians = kind.hessians(source, hf_model, dense, chosen, backend)
        candidates = quantize(hf_model, hessians, methods, list(left_dense), backend)
        if not candidates[methods[0]]:
            raise InputError(f"No layer of {self.source.base} can be quantised: {next(iter(left_dense.values()))}.")

        reference, errors = outputs(dense, held_out) if methods[1:] else [], {}
        for method, weights in candidates.items():
            kind.write(source, kind.stored(source), weights, folder.parent / method)
            if reference:
                found = outputs(self._load(folder.parent / method), held_out)
                errors[method] = kind.fidelity.of(reference, found).error
        method = min(methods, key=lambda name: errors.get(name, 0))
        (folder.parent / method).replace(folder)
        return Quantized(candidates[method], Quantization(method, errors, tokens, left_dense))

    def _load(self, folder: Path, activations: str | None = None) -> Model:
        return load_model(stored_source(folder), self.kind, uncached(activations or self.settings.engine.activations))

    def _seal(self, folder: Path) -> None:
        self.samples.write(folder)
        lineage.write(lineage.of(self.source), folder)
        gate_rows.copy(self.source.folder, folder)
        if self.own_gate_rows:
            gate_rows.write_rows(folder, self.own_gate_rows)
        self.add_companions(folder)
        origin = self.source.manifest or Manifest(self.kind, self.source.base, self.source.base_revision)
        model = self._load(folder, "fp32" if default_backend().computes_in_fp32(EngineSettings()) else "bf16")
        replace(origin, examples=record_examples(model, self.samples.validation)).write(folder)


def _first(requests: Iterable[Encoded], tokens: int) -> list[list[Encoded]]:
    """Returns batches, until they hold so many tokens."""
    chosen = []
    for batch in in_batches(requests, min(2048, tokens)):
        chosen.append(batch)
        if (tokens := tokens - sum(encoded.tokens for encoded in batch)) <= 0:
            break
    return chosen


def _explain(fidelity: Fidelity, settings: QuantSettings, harm: dict[str, float], kept: list[str]) -> str:
    worst = list(harm)[: len(kept) + WORST_BLOCKS]
    tried = f" That is with {len(kept)} blocks in BF16, by quant.max_dense_share={settings.max_dense_share:g}."
    return (
        f"FP4 strays from BF16, with {fidelity}: {' and '.join(fidelity.breaches(settings))}.{tried if kept else ''} "
        f"Alone, these layers hurt most: {', '.join(f'{name} ({harm[name]:.2g})' for name in worst[:WORST_BLOCKS])}. "
        f"Keep them in BF16 with quant.keep_dense=[{','.join([*settings.keep_dense, *worst])}], or loosen the gate."
    )


def check_free(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        what = "holds a model" if (out / FILE).exists() else "exists"
        raise InputError(f"{out} already {what}: name a new folder.")


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Yields a folder that becomes `out` on success, inside a scratch folder that goes away."""
    check_free(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        (folder := Path(scratch) / "model").mkdir()
        yield folder
        folder.replace(out)
