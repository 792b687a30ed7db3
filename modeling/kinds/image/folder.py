"""Reads and writes a diffusers pipeline's folder. Only its transformer is ever tuned or quantised."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from safetensors.torch import save_file

from conf.errors import InputError
from conf.schema import EngineSettings
from modeling.backends.base import Backend
from modeling.backends.select import default_backend
from modeling.folder.source import PIPELINE_INDEX, Source
from modeling.kinds.image.families import PIPELINES, PipelineFamily
from modeling.kinds.image.pixels import PixelPipeline
from quant import checkpoint
from quant.nvfp4 import FP4Weight

if TYPE_CHECKING:  # diffusers is an extra
    from diffusers import DiffusionPipeline, ModelMixin

TRANSFORMER, WEIGHTS, SAMPLING = "transformer", "diffusion_pytorch_model.safetensors", "sampling.json"


@dataclass(frozen=True)
class Sampling:
    """Holds how a model draws. A predictor only works with the values that it was trained for."""

    size: int = 512
    steps: int = 28
    guidance: float = 5.0
    full_every: int = 1  # one step in so many runs the whole transformer, and the others are predicted
    full_steps: Sequence[int] | None = None  # which those are; in format 1 they are evenly spaced

    @property
    def schedule(self) -> Sequence[int]:
        return self.full_steps or range(0, self.steps, self.full_every)


def read_sampling(source: Source) -> Sampling:
    path = source.folder_with(SAMPLING) / SAMPLING
    return Sampling(**json.loads(path.read_bytes())) if path.exists() else Sampling()


def write_sampling(sampling: Sampling, folder: Path) -> None:
    (folder / SAMPLING).write_text(json.dumps(asdict(sampling)))


def _diffusers() -> ModuleType:
    try:
        import diffusers
    except ImportError:
        raise InputError("Image models need Seatrial's images extra: install it.") from None
    diffusers.utils.logging.disable_progress_bar()
    return diffusers


def _index(source: Source) -> dict[str, Any]:
    if not (path := source.weights / PIPELINE_INDEX).exists():
        raise InputError(f"{source.base} is not a diffusers pipeline: it has no {PIPELINE_INDEX}.")
    return json.loads(path.read_bytes())


def _components(source: Source) -> dict[str, str]:
    """Returns the components beside the transformer, each with the library that loads it."""
    parts = {name: value for name, value in _index(source).items() if isinstance(value, list) and value[0]}
    return {name: library for name, (library, _) in parts.items() if name != TRANSFORMER}


def pipeline_family(source: Source) -> PipelineFamily:
    if (name := str(_index(source).get("_class_name"))) not in PIPELINES:
        raise InputError(f"{source.base} is a {name}: name a {' or a '.join(PIPELINES)}.")
    for component, library in _components(source).items():
        # diffusers would import any other library that the index names, or a file of the model's.
        if library not in ("diffusers", "transformers") or not component.isidentifier() or component == "transformer_2":
            raise InputError(f"{source.base} has a component that Seatrial does not load: {component}, from {library}.")
    return PIPELINES[name]


def empty_transformer(source: Source) -> "ModelMixin":
    config = json.loads((source.network / "config.json").read_bytes())
    config.pop("quantization_config", None)
    with init_empty_weights(include_buffers=False):
        return getattr(_diffusers(), pipeline_family(source).transformer).from_config(config)


def is_untrained(source: Source) -> bool:
    return not any(source.network.glob("*.safetensors"))


def load_transformer(source: Source) -> "ModelMixin":
    """Loads the transformer as it is stored: frozen, on the CPU and without its adapter.

    A config alone gives random weights.
    """
    model = empty_transformer(source)
    if is_untrained(source):
        return type(model).from_config(model.config).requires_grad_(False).eval()
    default_backend().check_room(source.network)
    try:
        checkpoint.read_into(model, source.network, "diffusion_pytorch_model*.safetensors")
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"The weights in {source.network} do not load: {' '.join(str(error).split())[:200]}") from None
    return model.requires_grad_(False).eval()


def pixel_pipeline(source: Source, transformer: "ModelMixin") -> PixelPipeline | None:
    index = _index(source)
    return PixelPipeline(transformer, index["words"]) if index["_class_name"] == PixelPipeline.__name__ else None


def load_pipeline(source: Source, transformer: "ModelMixin", backend: Backend) -> "DiffusionPipeline":
    if pixels := pixel_pipeline(source, transformer):
        return pixels
    index, components = _index(source), _components(source)
    absent = {name: None for name, value in index.items() if isinstance(value, list) and not value[0]}
    dtype = torch.float32 if backend.computes_in_fp32(EngineSettings()) else torch.bfloat16
    pipeline = getattr(_diffusers(), index["_class_name"]).from_pretrained(
        source.weights, **absent | {TRANSFORMER: transformer}, dtype=dtype, use_safetensors=True
    )
    for component in (getattr(pipeline, name) for name in components):
        if isinstance(component, torch.nn.Module):
            component.requires_grad_(False).to(backend.device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def write_transformer(transformer: "ModelMixin", fp4: dict[str, FP4Weight], folder: Path) -> None:
    tensors, config = transformer.state_dict(), json.loads(transformer.to_json_string())
    if fp4:
        tensors, config["quantization_config"] = checkpoint.with_fp4(transformer, fp4)
    (folder / TRANSFORMER).mkdir(parents=True)
    (folder / TRANSFORMER / "config.json").write_text(json.dumps(config, indent=1))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / TRANSFORMER / WEIGHTS, {"format": "pt"})


def copy_components(source: Source, folder: Path) -> None:
    """Copies the text encoders, the VAE and the scheduler as they are."""
    shutil.copyfile(source.weights / PIPELINE_INDEX, folder / PIPELINE_INDEX)
    for name in _components(source):
        unused = shutil.ignore_patterns("*.bin", "*.fp16*", "*.py")
        shutil.copytree(source.weights / name, folder / name, ignore=unused, copy_function=shutil.copyfile)
