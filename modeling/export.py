"""Writes the self-contained BF16 and FP4 folders that replicas load."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from conf.errors import CheckError, InputError
from conf.schema import QuantSettings
from modeling.kind import Fidelity, Kind, Model
from modeling.kinds import KINDS, batches, load_model, outputs, uncached
from modeling.manifest import FILE, Manifest
from modeling.network import default_device
from modeling.reload import record_examples
from modeling.samples import Samples, shipped_samples
from modeling.source import BASE, Source, stored_source
from quant import checkpoint
from quant.layers import blocks
from quant.quantize import dense_layers, quantize

HELD_OUT = 64  # most calibration samples set aside to choose a method; the gate's samples play no part in that
WORST_BLOCKS = 4


@dataclass(frozen=True)
class Export:
    """A model on its way into a folder."""

    source: Source
    kind: str
    samples: Samples
    add_companions: Callable[[Path], None] = lambda folder: None
    base_apart: bool = False  # the base gets a folder of its own, which is the same whatever the adapter

    def to_bf16(self, out: Path) -> None:
        with _new_folder(out) as folder:
            if self.base_apart:
                self._base(folder)._write_bf16(folder / BASE)
            else:
                self._write_bf16(folder)
            self._seal(folder)

    def to_fp4(self, out: Path, settings: QuantSettings) -> dict[str, Any]:
        """Returns the fidelity figures. Below the gate it raises CheckError and leaves no `out`."""
        with _new_folder(out) as folder:
            if self.base_apart:
                (weights := folder.parent / "scratch" / BASE).mkdir(parents=True)
                details = self._base(folder)._write_fp4(weights, settings)[1]
                weights.replace(folder / BASE)
                self._write_bf16(folder.parent / "bf16")
                dense = self._load(folder.parent / "bf16")
            else:
                dense, details = self._write_fp4(folder, settings)
            fp4, bodies = self._load(folder), self.samples.validation[: self._kind.fidelity_samples]
            fidelity: Any = self._kind.fidelity.of(outputs(dense, bodies), outputs(fp4, bodies))
            if fidelity.breaches(settings):
                raise CheckError(_explain(fidelity, settings, self._worst_blocks(dense, fp4, bodies[:16])))
            del dense, fp4
            self._seal(folder)
        return asdict(fidelity) | details

    @property
    def _kind(self) -> Kind:
        return KINDS[self.kind]

    def _write_bf16(self, folder: Path) -> None:
        self._kind.write(self.source, self._kind.dense(self.source).bfloat16(), {}, folder)

    def _base(self, folder: Path) -> "Export":
        """Writes all that is not the base to `folder`. The base is calibrated on the text that ships with Seatrial."""
        self.source.copy_adapter(folder)
        self.source.copy_tokenizer(folder)
        return Export(replace(self.source, folder=self.source.weights), self.kind, shipped_samples(self.kind))

    def _write_fp4(self, folder: Path, settings: QuantSettings) -> tuple[Model, dict[str, Any]]:
        """Returns the BF16 model, and how the FP4 one was made. It uses the parent of `folder` as scratch."""
        self._write_bf16(dense_folder := folder.parent / "bf16")
        dense = self._load(dense_folder)
        if checkpoint.is_fp4(self.source.network):
            self._kind.copy(self.source, folder)
            return dense, {"method": "stored"}
        return dense, self._quantize(dense, stored_source(dense_folder), folder, settings)

    def _quantize(self, dense: Model, source: Source, folder: Path, settings: QuantSettings) -> dict[str, Any]:
        kind, device = self._kind, default_device()
        methods = ["gptq", "search"] if settings.method == "auto" else [settings.method]
        count = min(HELD_OUT, len(self.samples.calibration) // 5) if methods[1:] else 0
        held_out = self.samples.calibration[:count] or self.samples.calibration
        chosen, tokens = [], 0
        for batch in batches(dense, self.samples.calibration[count:], min(2048, settings.calibration_tokens)):
            chosen.append(batch)
            if (tokens := tokens + sum(encoded.tokens for encoded in batch)) >= settings.calibration_tokens:
                break

        left_dense = dense_layers(stock := kind.stored(source), settings.keep_dense)
        run = kind.calibration(source, stock, dense, chosen, device)
        candidates = quantize(stock, run, methods, list(left_dense), device)
        if not candidates[methods[0]]:
            raise InputError(f"No layer of {self.source.base} can be quantised: {next(iter(left_dense.values()))}.")

        reference, errors = outputs(dense, held_out) if methods[1:] else [], {}
        for method, weights in candidates.items():
            kind.write(source, kind.stored(source), weights, folder.parent / method)
            if reference:
                errors[method] = kind.fidelity.of(
                    reference, outputs(self._load(folder.parent / method), held_out)
                ).error
        method = min(methods, key=lambda name: errors.get(name, 0))
        (folder.parent / method).replace(folder)
        return {"method": method, "held_out_error": errors, "calibration_tokens": tokens, "dense_layers": left_dense}

    def _worst_blocks(self, dense: Model, fp4: Model, bodies: list[dict[str, Any]]) -> dict[str, float]:
        """The error that each causes in FP4, in an otherwise dense model."""
        reference, harm = outputs(dense, bodies), {}
        for name, block in blocks(dense.stock).items():
            dense.stock.set_submodule(name, fp4.stock.get_submodule(name))
            harm[name] = self._kind.fidelity.of(reference, outputs(dense, bodies)).error
            dense.stock.set_submodule(name, block)
        return dict(sorted(harm.items(), key=lambda item: -item[1])[:WORST_BLOCKS])

    def _load(self, folder: Path, activations: str = "bf16") -> Model:
        return load_model(stored_source(folder), self.kind, uncached(activations))

    def _seal(self, folder: Path) -> None:
        self.samples.write(folder)
        self.add_companions(folder)
        origin = self.source.manifest or Manifest(self.kind, self.source.base, self.source.base_revision)
        model = self._load(folder, "fp32" if default_device().type == "cpu" else "bf16")
        replace(origin, examples=record_examples(model, self.samples.validation)).write(folder)


def _explain(fidelity: Fidelity, gate: QuantSettings, worst: dict[str, float]) -> str:
    return (
        f"FP4 strays from BF16, with {fidelity}: {' and '.join(fidelity.breaches(gate))}. "
        f"Alone, these layers hurt most: {', '.join(f'{name} ({error:.2g})' for name, error in worst.items())}. "
        f"Keep them in BF16 with quant.keep_dense=[{','.join([*gate.keep_dense, *worst])}], or loosen the gate."
    )


def check_free(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        what = "holds a model" if (out / FILE).exists() else "exists"
        raise InputError(f"{out} already {what}: name a new folder.")


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` on success, inside a scratch folder that goes away."""
    check_free(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        (folder := Path(scratch) / "model").mkdir()
        yield folder
        folder.replace(out)
