"""The `image` kind, as the pipeline and the quantiser see it."""

import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from conf.errors import InputError
from conf.schema import EngineSettings, QuantSettings
from modeling import adapter
from modeling.backends.base import Backend
from modeling.image import folder, predictor
from modeling.image.model import ImageModel
from modeling.kind import Fidelity, Kind, standard_error
from modeling.network import place
from modeling.source import PIPELINE_INDEX, Source
from quant import checkpoint
from quant.nvfp4 import FP4Weight


@dataclass(frozen=True)
class PictureFidelity(Fidelity):
    mse: float  # of pixels from 0 to 1, for the same prompts and seeds
    psnr: float
    pictures: int

    @classmethod
    def of(cls, reference: Sequence[Tensor], other: Sequence[Tensor]) -> "PictureFidelity":
        errors = [(a - b).square().mean().item() for a, b in zip(reference, other, strict=True)]
        return cls._of_errors(errors)

    @classmethod
    def pooled(cls, parts: Sequence["PictureFidelity"]) -> "PictureFidelity":
        return cls._of_errors([part.mse for part in parts for _ in range(part.pictures)])

    @classmethod
    def margins(cls, parts: Sequence["PictureFidelity"], gate: QuantSettings) -> list[tuple[float, float]]:
        return [(10 ** (-gate.min_psnr / 10) - cls.pooled(parts).mse, standard_error([part.mse for part in parts]))]

    @classmethod
    def _of_errors(cls, errors: Sequence[float]) -> "PictureFidelity":
        mse = sum(errors) / len(errors)
        return cls(mse, -10 * math.log10(max(mse, 1e-10)), len(errors))

    @property
    def error(self) -> float:
        return self.mse

    def breaches(self, gate: QuantSettings) -> list[str]:
        return [] if self.psnr >= gate.min_psnr else [f"PSNR < quant.min_psnr={gate.min_psnr:g}"]

    def __str__(self) -> str:
        return f"PSNR {self.psnr:.1f} dB on {self.pictures} pictures"


class ImageKind(Kind):
    markers = (PIPELINE_INDEX,)
    fidelity = PictureFidelity

    def ask_about(self, text: str, index: int) -> dict[str, Any]:
        return {"prompt": text.partition(". ")[0], "seed": index}

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> ImageModel:
        if folder.is_untrained(source):
            raise InputError(f"{source.base} has no weights: train it with the flow recipe.")
        transformer, skipper = folder.load_transformer(source), None
        if (path := source.folder / predictor.FILE).exists():
            tensors = load_file(path)
            count = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
            skipper = predictor.Predictor(folder.empty_transformer(source), count)
            skipper.load_state_dict(tensors, assign=True)
            place(skipper.requires_grad_(False).eval(), backend, engine, fuse=False)
        place(transformer, backend, engine, fuse=False)
        if source.adapter:
            adapter.attach(transformer, source.adapter)
        return ImageModel(source, transformer, backend, folder.read_sampling(source), skipper)

    def stored(self, source: Source) -> Any:
        return folder.load_transformer(source)

    def dense(self, source: Source) -> Any:
        checkpoint.expand(transformer := self.stored(source), folder.empty_transformer(source))
        return adapter.attach(transformer, source.adapter).merge_and_unload() if source.adapter else transformer

    def write(self, source: Source, stock: Any, fp4: dict[str, FP4Weight], to: Path) -> None:
        folder.write_transformer(stock, fp4, to)
        self._write_rest(source, to)

    def copy(self, source: Source, to: Path) -> None:
        shutil.copytree(source.network, to / folder.TRANSFORMER, copy_function=shutil.copyfile)
        self._write_rest(source, to)

    def _write_rest(self, source: Source, to: Path) -> None:
        folder.copy_components(source, to)
        folder.write_sampling(folder.read_sampling(source), to)
        if (path := source.folder / predictor.FILE).exists():
            save_file({name: tensor.bfloat16() for name, tensor in load_file(path).items()}, to / path.name)

    def calibration(
        self, source: Source, stock: Any, dense: Any, batches: Iterable[list[Any]], backend: Backend
    ) -> Callable[[], object]:
        """Each step's input depends on the steps before it, so the inputs are those of the dense model's runs."""
        calls: list[dict[str, Any]] = []
        with (
            dense.stock.register_forward_pre_hook(lambda _, __, inputs: calls.append(inputs), with_kwargs=True),
            # Only the full steps will meet the quantised blocks.
            dense.predictor.register_forward_hook(lambda *_: calls.__delitem__(-1))
            if dense.predictor
            else nullcontext(),
        ):
            for batch in batches:
                dense.outputs(batch)
        place(stock, backend, EngineSettings(), fuse=False, skip_blocks=True)
        return lambda: [stock(**inputs) for inputs in calls]
