"""What can be measured: a model folder, or random weights in the shape of a config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from conf.schema import EngineSettings
from modeling.backends.base import Backend
from modeling.folder.source import stored_source
from modeling.kinds.lookup import load_model
from modeling.kinds.samples import read_samples
from modeling.network.backbone import Backbone
from modeling.network.loading import empty_model, place
from quant.layers import StoredFP4, blocks, linears, matrix
from quant.nvfp4 import round_to_nearest
from quant.quantize import dense_layers

INPUTS = 32
# The input lengths of the published FP4 benchmark that this one is compared with.
REFERENCE_LENGTHS = 176, 201, 411, 195, 167, 157, 229, 311, 551, 241, 196, 213, 261, 301, 726, 510
LABELS = 4


Input = TypeVar("Input")


@dataclass(frozen=True)
class Subject(Generic[Input]):
    decoder: nn.Module
    inputs: list[Input]
    run: Callable[[Sequence[Input]], list[Tensor]]  # from inputs to outputs on the CPU


def from_folder(folder: Path, engine: EngineSettings, backend: Backend) -> Subject:
    source = stored_source(folder)
    assert source.manifest
    # Inputs repeat here, and a cache of prefixes would answer them without computing.
    model = load_model(source, source.manifest.kind, replace(engine, prefix_cache_mb=0), backend)
    bodies = read_samples(folder, source.manifest.kind).validation
    inputs = [bodies[index % len(bodies)] for index in range(min(INPUTS, max(8, len(bodies) // 8 * 8)))]
    return Subject(model.hf_model, inputs, lambda batch: model.outputs([*map(model.encode, batch)]))


@torch.no_grad()
def random_model(
    config: PreTrainedConfig, fp4: bool, backend: Backend, dtype: torch.dtype = torch.bfloat16
) -> PreTrainedModel:
    """Returns a model of random weights.

    Each call draws the same decoder, a block at a time, so an FP4 model never needs a dense one's room.

    The output layer stays empty until `draw` is called on the model.
    """
    model = empty_model(config).eval()
    dense = dense_layers(decoder := model.get_decoder(), [])
    torch.manual_seed(0)
    for prefix, block in blocks(decoder).items():
        draw(block, backend, dtype)
        for name, layer in linears(block).items():
            if fp4 and f"{prefix}.{name}" not in dense:
                block.set_submodule(name, StoredFP4(round_to_nearest(matrix(layer)), layer.bias))  # type: ignore[arg-type]
    draw(decoder, backend, dtype)
    return model


@torch.no_grad()
def from_config(path: Path, fp4: bool, padded: bool, engine: EngineSettings, backend: Backend) -> Subject:
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False).get_text_config()
    place(decoder := random_model(config, fp4, backend).get_decoder(), backend, engine, fuse=not padded)
    backbone = Backbone(decoder, backend, share_prefixes=not padded)
    backbone.accelerate(replace(engine, prefix_cache_mb=0))
    head = torch.randn(config.hidden_size, LABELS, device=backend.device) / config.hidden_size**0.5

    @torch.no_grad()
    def run(paths: Sequence[tuple[int, ...]]) -> list[Tensor]:
        hidden = backbone(paths)
        return list((hidden.states[[row[-1] for row in hidden.rows]].float() @ head).softmax(-1).cpu())

    random = np.random.default_rng(0)
    return Subject(
        decoder, [tuple(random.integers(config.vocab_size, size=n).tolist()) for n in REFERENCE_LENGTHS], run
    )


def draw(root: nn.Module, backend: Backend, dtype: torch.dtype) -> None:
    """Gives random values to the parameters that have none."""
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                values = torch.empty_like(parameter, device=backend.device, dtype=dtype).normal_(0, 0.02)
                if parameter.dim() == 1 and name == "weight":  # the gain of a norm
                    values += 1
                setattr(module, name, nn.Parameter(values, requires_grad=False))
