"""A pipeline with no VAE and no text encoder, for a Wan transformer that is trained from nothing."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from modeling.kinds.request import TooLongError

if TYPE_CHECKING:  # diffusers is an extra
    from diffusers import ModelMixin


@dataclass(frozen=True)
class PixelPipeline:
    """Draws as diffusers' own pipelines do, but on pixels in [-1, 1], as videos of one frame."""

    transformer: "ModelMixin"
    words: int  # in a prompt, at most

    def split(self, prompt: str) -> list[str]:
        if len(words := prompt.casefold().replace("_", " ").split()) > self.words:
            raise TooLongError(("prompt",), f"has {len(words)} words, and this model takes {self.words}: shorten it")
        return words

    def embed(self, prompts: Sequence[str]) -> Tensor:
        """Returns a vector for each word.

        A word's vector is its hash, so there is no vocabulary. The transformer learns what each means.
        """
        vectors = np.zeros((len(prompts), self.words, self.transformer.config.text_dim), np.float32)
        for row, prompt in zip(vectors, prompts, strict=True):
            for place, word in enumerate(self.split(prompt)):
                row[place] = np.frombuffer(hashlib.shake_128(word.encode()).digest(row.shape[1]), np.int8) / 74
        return torch.from_numpy(vectors).to(self.transformer.device, self.transformer.dtype)

    @torch.no_grad()
    def __call__(
        self,
        prompt: list[str],
        *,
        height: int,
        width: int,
        num_inference_steps: int,
        guidance_scale: float,
        generator: list[torch.Generator],
        callback_on_step_end: Callable[..., object],
        **_: object,
    ) -> tuple[np.ndarray]:
        shape = self.transformer.config.in_channels, 1, height, width
        x = torch.stack([torch.randn(shape, generator=own) for own in generator]).to(self.transformer.device)
        contexts = [self.embed(prompt)]
        if guidance_scale > 1:
            contexts.append(self.embed([""] * len(prompt)))
        for step in range(num_inference_steps):  # Euler steps, from noise at 1 to the picture at 0
            time = x.new_full((len(x),), 1000 * (1 - step / num_inference_steps))
            inputs = {"hidden_states": x.to(self.transformer.dtype), "timestep": time, "return_dict": False}
            velocity, *unguided = (self.transformer(**inputs, encoder_hidden_states=c)[0].float() for c in contexts)
            if unguided:
                velocity = torch.lerp(unguided[0], velocity, guidance_scale)
            x = x - velocity / num_inference_steps
            callback_on_step_end(self, step, time, {})
        return ((x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 4, 1).cpu().numpy(),)
