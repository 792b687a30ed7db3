"""Reads and writes NVFP4 model folders: compressed-tensors both ways, and NVIDIA Model Optimizer's."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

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
    if config.get("transform_config"):
        raise InputError(
            f"{folder} has a transform_config, whose rotations Seatrial does not apply: give another model."
        )
    return True


def read_tensors(folder: Path, files: str = "model*.safetensors") -> tuple[dict[str, Tensor], dict[str, FP4Weight]]:
    """Returns the dense tensors by name, and the FP4 weights by the name of their layer."""
    tensors: dict[str, Tensor] = {}
    for path in sorted(folder.glob(files)):
        if ".fp16" not in path.name:
            tensors |= load_file(path)
    weights = {}
    for layer, _, last in [name.rpartition(".") for name in tensors]:
        try:
            if last == "weight_global_scale":
                packed, divisor = tensors.pop(f"{layer}.weight_packed"), tensors.pop(f"{layer}.{last}")
            elif last == "weight_scale_2":  # Model Optimizer stores a factor
                packed, divisor = tensors.pop(f"{layer}.weight"), 1 / tensors.pop(f"{layer}.{last}").float()
            else:
                continue
            weights[layer] = FP4Weight(packed, tensors.pop(f"{layer}.weight_scale"), divisor.float().reshape(1)).check()
        except (KeyError, ValueError, RuntimeError):
            raise InputError(f"{folder}: the tensors of {layer} are not one NVFP4 matrix.") from None
    return tensors, weights


def read_into(model: nn.Module, folder: Path, files: str = "model*.safetensors") -> None:
    """Fills a model whose parameters are on the meta device. No dense copy of an FP4 layer is made."""
    tensors, weights = read_tensors(folder, files)
    for name, layer in linears(model).items():
        if weight := weights.get(name):
            if weight.shape != matrix(layer).shape:
                raise InputError(f"{folder}: {name} does not have the shape that config.json gives it.")
            model.set_submodule(name, StoredFP4(weight, tensors.pop(f"{name}.bias", None)))
    model.load_state_dict(tensors, strict=False, assign=True)
    if callable(tie := getattr(model, "tie_weights", None)):
        tie()
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise InputError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}: fetch it again.")


def with_fp4(model: nn.Module, weights: dict[str, FP4Weight]) -> tuple[dict[str, Tensor], dict[str, object]]:
    """Returns a dense model's tensors with `weights` in place of those layers' own, and its `quantization_config`."""
    tensors = {name: x for name, x in model.state_dict().items() if name.removesuffix(".weight") not in weights}
    return tensors | stored_tensors(weights), config_without([name for name in linears(model) if name not in weights])


def stored_tensors(weights: dict[str, FP4Weight]) -> dict[str, Tensor]:
    # Siblings share one global scale, and safetensors stores no tensor twice.
    return {f"{name}.{key}": x.clone() for name, weight in weights.items() for key, x in weight.tensors().items()}


def config_without(dense: list[str]) -> dict[str, object]:
    """Returns the `quantization_config` of a model whose linear layers are in FP4, but for these."""
    from compressed_tensors import quantization as ct  # takes seconds, and replicas never need it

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
        ignore=dense,
    )
    return config.model_dump(mode="json")


def expand(model: nn.Module, dense_twin: nn.Module) -> None:
    """Turns each stored FP4 layer of `model` into the BF16 layer that its twin on the meta device has."""
    for name, layer in linears(model).items():
        if isinstance(layer, StoredFP4):
            dense = dense_twin.get_submodule(name).to_empty(device="cpu").bfloat16()
            matrix(dense).copy_(layer.fp4.expand())
            dense.bias = None if layer.bias is None else nn.Parameter(layer.bias)  # type: ignore[assignment]
            model.set_submodule(name, dense)
