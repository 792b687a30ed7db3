"""What differs between the pipelines that Seatrial takes. A new family is one more entry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:  # diffusers is an extra
    from diffusers import DiffusionPipeline


@dataclass(frozen=True)
class PipelineFamily:
    transformer: str  # its class in diffusers
    options: dict[str, int]  # of a call that makes still pictures
    conditions: Callable[
        ["DiffusionPipeline", list[str]], dict[str, Tensor]
    ]  # (pipeline, prompts) -> inputs of the transformer
    latents: Callable[
        ["DiffusionPipeline", Tensor], Tensor
    ]  # (pipeline, pixels [batch, channels, height, width] in [-1, 1])


def _wan_latents(pipeline: "DiffusionPipeline", pixels: Tensor) -> Tensor:
    z, config = pipeline.vae.encode(pixels[:, :, None].to(pipeline.vae.dtype)).latent_dist.mode(), pipeline.vae.config
    mean, deviation = (z.new_tensor(values).view(-1, 1, 1, 1) for values in (config.latents_mean, config.latents_std))
    return (z - mean) / deviation


def _wan_conditions(pipeline: "DiffusionPipeline", prompts: list[str]) -> dict[str, Tensor]:
    embedded, _ = pipeline.encode_prompt(prompts, do_classifier_free_guidance=False, max_sequence_length=512)
    return {"encoder_hidden_states": embedded}


def _sd3_latents(pipeline: "DiffusionPipeline", pixels: Tensor) -> Tensor:
    z, config = pipeline.vae.encode(pixels.to(pipeline.vae.dtype)).latent_dist.mode(), pipeline.vae.config
    return (z - config.shift_factor) * config.scaling_factor


def _sd3_conditions(pipeline: "DiffusionPipeline", prompts: list[str]) -> dict[str, Tensor]:
    embedded, _, pooled, _ = pipeline.encode_prompt(prompts, None, None, do_classifier_free_guidance=False)
    return {"encoder_hidden_states": embedded, "pooled_projections": pooled}


PIPELINES = {
    "PixelPipeline": PipelineFamily(
        "WanTransformer3DModel",
        {},
        lambda pipeline, prompts: {"encoder_hidden_states": pipeline.embed(prompts)},
        lambda _, pixels: pixels[:, :, None],
    ),
    "WanPipeline": PipelineFamily("WanTransformer3DModel", {"num_frames": 1}, _wan_conditions, _wan_latents),
    "StableDiffusion3Pipeline": PipelineFamily("SD3Transformer2DModel", {}, _sd3_conditions, _sd3_latents),
}
