"""Writes the self-contained BF16 and FP4 folders that replicas load."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from conf.errors import CheckError, InputError
from conf.schema import QuantSettings
from modeling import adapter
from modeling.backbone import Backbone
from modeling.fidelity import Fidelity, compare, harm_by_block
from modeling.kinds import KINDS, Model, batches, distributions, load_model, uncached
from modeling.manifest import FILE, Manifest
from modeling.network import Network, default_device, empty_model, load_weights, place
from modeling.reload import record_examples
from modeling.samples import Samples
from modeling.source import ADAPTER_CONFIG, Source, stored_source
from quant import checkpoint
from quant.nvfp4 import FP4Weight
from quant.quantize import dense_layers, quantize

HELD_OUT = 64  # most calibration samples set aside to choose a method; the gate's samples play no part in that
WORST_BLOCKS = 4


@dataclass(frozen=True)
class Export:
    """A model on its way into a folder."""

    source: Source
    kind: str
    samples: Samples

    def to_bf16(self, out: Path) -> None:
        with _new_folder(out) as folder:
            self._write_bf16(folder)
            self._seal(folder)

    def to_fp4(self, out: Path, settings: QuantSettings) -> dict[str, Any]:
        """Returns the fidelity figures. Below the gate it raises CheckError and leaves no `out`."""
        with _new_folder(out) as folder:
            (dense_folder := folder.parent / "bf16").mkdir()
            self._write_bf16(dense_folder)
            dense = self._load(dense_folder)
            if checkpoint.is_fp4(self.source.weights):
                details = self._copy_fp4(folder)
            else:
                details = self._quantize(dense, dense_folder, folder, settings)
            fp4, bodies = self._load(folder), self.samples.validation
            fidelity = compare(distributions(dense, bodies), distributions(fp4, bodies))
            if fidelity.breaches(settings):
                raise CheckError(_explain(fidelity, settings, harm_by_block(dense, fp4, bodies[:16])))
            del dense, fp4
            self._seal(folder)
        return asdict(fidelity) | details

    def _write_bf16(self, folder: Path) -> None:
        stock = load_weights(self.source)
        checkpoint.expand(stock, empty_model(stock.config))
        if self.source.adapter:
            stock = adapter.attach(stock, self.source.adapter).merge_and_unload()
        stock.bfloat16().save_pretrained(folder)
        self._write_rest(stock, folder)

    def _write_rest(self, stock: Any, folder: Path) -> None:
        self.source.copy_tokenizer(folder)
        network = Network(stock, Backbone(stock.get_decoder(), torch.device("cpu"), share_prefixes=False))
        KINDS[self.kind](network, self.source, uncached()).save_head(folder)
        self.samples.write(folder)

    def _copy_fp4(self, folder: Path) -> dict[str, Any]:
        """An adapter stays beside its FP4 base: merged and rounded again, a light one would vanish."""
        for pattern in ("config.json", "hf_quant_config.json", "model*.safetensors*"):
            for path in self.source.weights.glob(pattern):
                shutil.copyfile(path, folder / path.name)
        for name in (ADAPTER_CONFIG, adapter.WEIGHTS) if self.source.adapter else ():
            shutil.copyfile(self.source.folder / name, folder / name)
        self._write_rest(load_weights(self.source), folder)
        return {"method": "stored"}

    def _quantize(self, dense: Model, dense_folder: Path, folder: Path, settings: QuantSettings) -> dict[str, Any]:
        source, device = stored_source(dense_folder), default_device()
        methods = ["gptq", "search"] if settings.method == "auto" else [settings.method]
        count = min(HELD_OUT, len(self.samples.calibration) // 5) if methods[1:] else 0
        held_out = self.samples.calibration[:count] or self.samples.calibration

        stock = load_weights(source)
        left_dense = dense_layers(stock, settings.keep_dense)
        place(stock.get_decoder(), device, uncached(), fuse=False, skip_blocks=True)
        model = KINDS[self.kind](Network(stock, Backbone(stock.get_decoder(), device)), source, uncached())

        def calibrate() -> None:
            for batch in batches(model, self.samples.calibration[count:], min(2048, settings.calibration_tokens)):
                model.distributions(batch)
                if model.network.backbone.tokens_computed >= settings.calibration_tokens:
                    break

        candidates = quantize(stock, calibrate, methods, list(left_dense), device)
        if not candidates[methods[0]]:
            raise InputError(f"No layer of {self.source.base} can be quantised: {next(iter(left_dense.values()))}.")

        def write(weights: dict[str, FP4Weight], to: Path) -> Path:
            checkpoint.write(pristine := load_weights(source), weights, to)
            self._write_rest(pristine, to)
            return to

        written = {name: write(weights, folder.parent / name) for name, weights in candidates.items()}
        reference = distributions(dense, held_out) if methods[1:] else []
        kl = {m: compare(reference, distributions(self._load(written[m]), held_out)).kl for m in methods if reference}
        method = min(methods, key=lambda name: kl.get(name, 0))
        written[method].replace(folder)
        tokens = model.network.backbone.tokens_computed
        return {"method": method, "held_out_kl": kl, "calibration_tokens": tokens, "dense_layers": left_dense}

    def _load(self, folder: Path, activations: str = "bf16") -> Model:
        return load_model(stored_source(folder), self.kind, uncached(activations))

    def _seal(self, folder: Path) -> None:
        origin = self.source.manifest or Manifest(self.kind, self.source.base, self.source.base_revision)
        model = self._load(folder, "fp32" if default_device().type == "cpu" else "bf16")
        replace(origin, examples=record_examples(model, self.samples.validation)).write(folder)


def _explain(fidelity: Fidelity, gate: QuantSettings, harm: list[tuple[str, float]]) -> str:
    worst = harm[:WORST_BLOCKS]
    return (
        f"FP4 strays from BF16 on {fidelity.answers} answers: {' and '.join(fidelity.breaches(gate))}. "
        f"Alone, these layers hurt most: {', '.join(f'{name} (KL {kl:.2g})' for name, kl in worst)}. "
        f"Keep them in BF16 with quant.keep_dense=[{','.join([*gate.keep_dense, *(name for name, _ in worst)])}], "
        "or change quant.min_agreement or quant.max_kl."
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
