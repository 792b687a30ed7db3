"""A pipeline, perhaps a predictor, and the way from a request to its pictures."""

import base64
import io
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from conf.body import Body
from modeling.backends.base import Backend
from modeling.folder.source import Source
from modeling.kinds.image import folder
from modeling.kinds.image.folder import Sampling
from modeling.kinds.image.predictor import Predictor
from modeling.kinds.image.request import ImageReply, ImageRequest, Picture, parse_request
from modeling.kinds.image.skipping import Shortcut, Skipping, best_steps, in_place_of_blocks

if TYPE_CHECKING:  # diffusers is an extra
    from diffusers import ModelMixin

VAE_STRIDE = 8  # pixels for each latent


class Encoder:
    """Checks a request. It needs no weights."""

    def __init__(self, source: Source, size: int) -> None:
        transformer = folder.empty_transformer(source)
        patch = transformer.config.patch_size
        self._pixels = folder.pixel_pipeline(source, transformer)
        patch_side = patch if isinstance(patch, int) else patch[-1]
        self.multiple = patch_side if self._pixels else VAE_STRIDE * patch_side
        self.channels = transformer.config.in_channels if self._pixels else 3
        self.size, self.patches = size, max(1, size // self.multiple) ** 2

    def __call__(self, body: Body) -> ImageRequest:
        request = parse_request(body, self.size, self.patches)
        if self._pixels:
            self._pixels.split(request.prompt)
        return request


class ImageModel(nn.Module):
    def __init__(
        self,
        source: Source,
        transformer: "ModelMixin",
        backend: Backend,
        sampling: Sampling,
        predictor: Predictor | None,
    ) -> None:
        super().__init__()
        self.hf_model, self.predictor, self.sampling, self.device = transformer, predictor, sampling, backend.device
        self.family, self.encode = folder.pipeline_family(source), Encoder(source, sampling.size)
        self.pipeline = folder.load_pipeline(source, transformer, backend)  # not a module: its parts are never trained

    @torch.no_grad()
    def sample(
        self, batch: Sequence[ImageRequest], skipping: Skipping, steps: int, output: str = "np"
    ) -> np.ndarray | Tensor:
        with in_place_of_blocks(self.hf_model, skipping):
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

    def draw(
        self, batch: Sequence[ImageRequest], steps: int, shortcut: Shortcut | None, full_steps: Sequence[int] = ()
    ) -> Tensor:
        """Returns pixels [pictures, height, width, channels], from 0 to 1. Without a shortcut, every step is full."""
        skipping = Skipping(self.hf_model, full_steps or self.sampling.schedule, shortcut)
        pictures = torch.as_tensor(self.sample(batch, skipping, steps))
        return pictures.reshape(-1, *pictures.shape[-3:])

    def measure_schedule(self, batch: Sequence[ImageRequest], shortcut: Shortcut, count: int) -> tuple[int, ...]:
        """Returns the `count` full steps with which `shortcut` ends nearest to where the whole transformer does."""

        def latents(skipping: Skipping) -> Tensor:
            return torch.as_tensor(self.sample(batch, skipping, self.sampling.steps, "latent")).float()

        def error(full_steps: Sequence[int]) -> float:
            return (latents(Skipping(self.hf_model, full_steps, shortcut)) - exact).square().mean().item()

        exact = latents(Skipping(self.hf_model))
        return best_steps(self.sampling.steps, count, error)

    def outputs(self, batch: Sequence[ImageRequest]) -> list[Tensor]:
        return list(self.draw(batch, self.sampling.steps, self.predictor))

    def run(self, batch: Sequence[ImageRequest]) -> list[ImageReply]:
        pictures, size, now = iter(self.outputs(batch)), self.sampling.size, int(time.time())
        return [
            ImageReply(now, f"{size}x{size}", "png", [Picture(_png(next(pictures)), seed) for seed in request.seeds])
            for request in batch
        ]


def _png(picture: Tensor) -> str:
    Image.fromarray((255 * picture).round().byte().squeeze(-1).numpy()).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
