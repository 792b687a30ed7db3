"""A pipeline, perhaps a predictor, and the way from a request to its pictures."""

import base64
import io
import time
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from modeling.backends.base import Backend
from modeling.image import folder, predictor
from modeling.image.folder import Sampling
from modeling.image.predictor import Predictor, Shortcut, Skipping, in_place_of_blocks
from modeling.image.request import ImageRequest, parse_request
from modeling.source import Source


class Encoder:
    """Checks a request. It needs no weights."""

    def __init__(self, source: Source, size: int) -> None:
        transformer = folder.empty_transformer(source)
        patch = transformer.config.patch_size
        self._pixels = folder.pixel_pipeline(source, transformer)
        self.multiple = (patch if isinstance(patch, int) else patch[-1]) * (1 if self._pixels else 8)  # a VAE's stride
        self.channels = transformer.config.in_channels if self._pixels else 3
        self.size, self.patches = size, max(1, size // self.multiple) ** 2

    def __call__(self, body: dict[str, Any]) -> ImageRequest:
        request = parse_request(body, self.size, self.patches)
        if self._pixels:
            self._pixels.split(request.prompt)
        return request


class ImageModel(nn.Module):
    def __init__(
        self, source: Source, transformer: Any, backend: Backend, sampling: Sampling, predictor: Predictor | None
    ) -> None:
        super().__init__()
        self.stock, self.predictor, self.sampling, self.device = transformer, predictor, sampling, backend.device
        self.family, self.encode = folder.family_of(source), Encoder(source, sampling.size)
        self.pipeline = folder.load_pipeline(source, transformer, backend)  # not a module: its parts are never trained

    @torch.no_grad()
    def sample(self, batch: Sequence[ImageRequest], skipping: Skipping, steps: int, output: str = "np") -> Any:
        with in_place_of_blocks(self.stock, skipping):
            return self.pipeline(
                [request.prompt for request in batch for _ in request.seeds],
                height=self.sampling.size,
                width=self.sampling.size,
                num_inference_steps=steps,
                guidance_scale=self.sampling.guidance,
                generator=[torch.Generator().manual_seed(seed) for request in batch for seed in request.seeds],
                callback_on_step_end=skipping.end_step,
                output_type=output,
                return_dict=False,
                **self.family.options,
            )[0]

    def draw(self, batch: Sequence[ImageRequest], steps: int, shortcut: Shortcut | None) -> Tensor:
        """[pictures, height, width, channels], from 0 to 1. Without a shortcut, every step is full."""
        skipping = Skipping(self.stock, self.sampling.full_every if shortcut else 1, shortcut or predictor.reuse)
        pictures = torch.from_numpy(self.sample(batch, skipping, steps))
        return pictures.reshape(-1, *pictures.shape[-3:])

    def outputs(self, batch: Sequence[ImageRequest]) -> list[Tensor]:
        return list(self.draw(batch, self.sampling.steps, self.predictor))

    def run(self, batch: Sequence[ImageRequest]) -> list[dict[str, Any]]:
        pictures, size = iter(self.outputs(batch)), self.sampling.size
        shared = {"created": int(time.time()), "size": f"{size}x{size}", "output_format": "png"}
        return [
            shared | {"data": [{"b64_json": _png(next(pictures)), "x_seed": seed} for seed in request.seeds]}
            for request in batch
        ]


def _png(picture: Tensor) -> str:
    Image.fromarray((255 * picture).round().byte().squeeze(-1).numpy()).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
