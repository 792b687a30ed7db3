"""The `image` kind, as the pipeline and the quantiser see it."""

import contextlib
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import load_file, save_file
from torch import Tensor

from conf.body import Body
from conf.errors import InputError
from conf.schema import EngineSettings, QuantSettings
from modeling.backends.base import Backend
from modeling.folder.source import PIPELINE_INDEX, Source
from modeling.kinds.base import Fidelity, Kind, standard_error
from modeling.kinds.image import folder, predictor
from modeling.kinds.image.model import ImageModel
from modeling.kinds.image.request import ImageRequest
from modeling.network import adapter
from modeling.network.loading import place
from quant import checkpoint
from quant.nvfp4 import FP4Weight

if TYPE_CHECKING:  # diffusers is an extra
    from diffusers import ModelMixin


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


class ImageKind(Kind[ImageModel, ImageRequest]):
    markers = (PIPELINE_INDEX,)
    fidelity = PictureFidelity

    def request_about(self, text: str, index: int) -> Body:
        return {"prompt": text.partition(". ")[0], "seed": index}

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> ImageModel:
        if folder.is_untrained(source):
            raise InputError(f"{source.base} has no weights: train it with the flow recipe.")
        transformer, skipper = folder.load_transformer(source), None
        if (path := source.folder / predictor.FILE).exists():
            skipper = predictor.Predictor.stored(
                folder.empty_transformer(source), load_file(path), folder.read_sampling(source)
            )
            place(skipper.requires_grad_(False).eval(), backend, engine, fuse=False)
        place(transformer, backend, engine, fuse=False)
        if source.adapter:
            adapter.attach(transformer, source.adapter)
        return ImageModel(source, transformer, backend, folder.read_sampling(source), skipper)

    def stored(self, source: Source) -> "ModelMixin":
        return folder.load_transformer(source)

    def dense(self, source: Source) -> "ModelMixin":
        checkpoint.expand(transformer := self.stored(source), folder.empty_transformer(source))
        return adapter.merged(transformer, source.adapter) if source.adapter else transformer

    def write(self, source: Source, hf_model: "ModelMixin", fp4: dict[str, FP4Weight], to: Path) -> None:
        folder.write_transformer(hf_model, fp4, to)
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
        self,
        source: Source,
        hf_model: "ModelMixin",
        dense: ImageModel,
        batches: Iterable[Sequence[ImageRequest]],
        backend: Backend,
    ) -> Callable[[], object]:
        """Records the dense model's inputs and replays them, since each step's input depends on the steps before it."""
        calls: list[dict[str, object]] = []
        with contextlib.ExitStack() as hooks:
            record = dense.hf_model.register_forward_pre_hook(
                lambda _, __, inputs: calls.append(inputs), with_kwargs=True
            )
            hooks.enter_context(record)
            if dense.predictor:  # only the full steps will meet the quantised blocks
                hooks.enter_context(dense.predictor.register_forward_hook(lambda *_: calls.__delitem__(-1)))
            for batch in batches:
                dense.outputs(batch)
        place(hf_model, backend, EngineSettings(), fuse=False, skip_blocks=True)
        return lambda: [hf_model(**inputs) for inputs in calls]
