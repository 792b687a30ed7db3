"""Reads and writes NVFP4 model folders: compressed-tensors both ways, and NVIDIA Model Optimizer's."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from conf.errors import InputError
from quant.layers import StoredFP4, linears, matrix
from quant.nvfp4 import BLOCK, FP4Weight

FORMAT = "nvfp4-pack-quantized"


def is_fp4(folder: Path) -> bool:
    """Returns whether `folder` holds NVFP4 weights. Any other quantisation is refused."""
    config = json.loads((folder / "config.json").read_bytes()).get("quantization_config")
    if config is None and (separate := folder / "hf_quant_config.json").exists():
        config = json.loads(separate.read_bytes()).get("quantization")
    if not config:
        return False
    found = config.get("format") or config.get("quant_algo") or config.get("quant_method")
    if found not in (FORMAT, "NVFP4", "W4A16_NVFP4"):
        raise InputError(f"{folder} is quantised as '{found}': give a dense or an NVFP4 model.")
    return True


def read_into(model: PreTrainedModel, folder: Path, files: str = "model*.safetensors") -> None:
    """Fills a model whose parameters are on the meta device. No dense copy of an FP4 layer is made."""
    tensors: dict[str, Tensor] = {}
    for path in sorted(folder.glob(files)):
        if ".fp16" not in path.name:
            tensors |= load_file(path)
    if not any("language_model." in name for name in model.state_dict()):  # the text part of a larger model
        tensors = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}
    for name, layer in linears(model).items():
        if weight := _take_fp4(tensors, name):
            rows, columns = matrix(layer).shape
            if weight.shape != (rows, columns) or weight.scale.shape != (rows, columns // BLOCK):
                raise InputError(f"{folder}: {name} does not have the shape that config.json gives it.")
            model.set_submodule(name, StoredFP4(weight, tensors.pop(f"{name}.bias", None)))
    model.load_state_dict(tensors, strict=False, assign=True)
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise InputError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}: fetch it again.")


def _take_fp4(tensors: dict[str, Tensor], layer: str) -> FP4Weight | None:
    if f"{layer}.weight_global_scale" in tensors:
        packed, divisor = tensors.pop(f"{layer}.weight_packed"), tensors.pop(f"{layer}.weight_global_scale")
    elif f"{layer}.weight_scale_2" in tensors:  # Model Optimizer stores a factor
        packed, divisor = tensors.pop(f"{layer}.weight"), 1 / tensors.pop(f"{layer}.weight_scale_2").float()
    else:
        return None
    return FP4Weight(packed, tensors.pop(f"{layer}.weight_scale"), divisor.float().reshape(1))


def with_fp4(model: nn.Module, weights: dict[str, FP4Weight]) -> tuple[dict[str, Tensor], dict[str, object]]:
    """Returns a dense model's tensors with `weights` in place of those layers' own, and its `quantization_config`."""
    from compressed_tensors import quantization as ct  # takes seconds, and replicas never need it

    tensors = model.state_dict()
    for name, weight in weights.items():
        del tensors[f"{name}.weight"]
        # Siblings share one global scale, and safetensors stores no tensor twice.
        tensors |= {f"{name}.{key}": tensor.clone() for key, tensor in weight.tensors().items()}
    arguments = ct.QuantizationArgs(
        num_bits=4,
        type="float",
        strategy="tensor_group",
        group_size=BLOCK,
        symmetric=True,
        dynamic=False,
        scale_dtype=torch.float8_e4m3fn,
    )
    config = ct.QuantizationConfig(
        config_groups={"group_0": ct.QuantizationScheme(targets=["Linear"], weights=arguments)},
        format=FORMAT,
        quantization_status="compressed",
        ignore=[name for name in linears(model) if name not in weights],
    )
    return tensors, config.model_dump(mode="json")


def write(model: PreTrainedModel, weights: dict[str, FP4Weight], folder: Path) -> None:
    """Writes a transformers model with `weights` in place of those layers' own."""
    tensors, config = with_fp4(model, weights)
    model.save_pretrained(folder, state_dict=tensors)
    path = folder / "config.json"
    stored = json.loads(path.read_bytes()) | {"quantization_config": config}
    path.write_text(json.dumps(stored, indent=2))


def expand(model: nn.Module, dense_twin: nn.Module) -> None:
    """Turns each stored FP4 layer of `model` into the BF16 layer that its twin on the meta device has."""
    for name, layer in linears(model).items():
        if isinstance(layer, StoredFP4):
            dense = dense_twin.get_submodule(name).to_empty(device="cpu").bfloat16()
            matrix(dense).copy_(layer.fp4.expand())
            dense.bias = None if layer.bias is None else nn.Parameter(layer.bias)  # type: ignore[assignment]
            model.set_submodule(name, dense)
