"""FP4 folders of transformers models. Their tensors have the names of the family's checkpoints, not of its modules."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from conf.errors import InputError
from modeling.network import experts
from modeling.private.transformers_api import as_stored
from quant import checkpoint
from quant.layers import StoredFP4, linears, shape_of
from quant.nvfp4 import FP4Weight


def write(model: PreTrainedModel, weights: dict[str, FP4Weight], folder: Path) -> None:
    """Writes the model with `weights` in place of those layers' own. Each expert's layers are stored by themselves."""
    names, tensors = stored_names(model), model.state_dict()
    replaced = [f"{layer}.weight" for layer in weights]
    for name, mixture in experts.mixtures(model).items():
        replaced += [f"{name}.{stack}" for stack in experts.stacks(mixture) if f"{name}.0.down_proj" in weights]
    for name in (*replaced, *_tied_copies(model)):
        tensors.pop(name, None)
    tensors = as_stored(model, tensors) | checkpoint.stored_tensors({names[n]: w for n, w in weights.items()})
    model.save_pretrained(folder, state_dict=tensors, save_original_format=False)
    # A router may hold a bare matrix here, and be a linear layer in a server.
    routers = [name for name, part in model.named_modules() if name.endswith((".gate", ".router"))]
    dense = [name for name in (*linears(model), *routers) if name not in weights]
    ignored = [spelling for name in dense for spelling in (name, *_stored_name(model, name))]
    config = json.loads((path := folder / "config.json").read_bytes())
    config["quantization_config"] = checkpoint.config_without(list(dict.fromkeys(ignored)))
    path.write_text(json.dumps(config, indent=2))


def _tied_copies(model: PreTrainedModel) -> list[str]:
    tied = dict(model.named_parameters(remove_duplicate=False))
    return [name for name, origin in model.all_tied_weights_keys.items() if tied.get(name) is tied.get(origin)]


def stored_names(model: PreTrainedModel) -> dict[str, str]:
    """Returns each linear layer's name in a checkpoint. One that checkpoints cut up or join with others has none."""
    names = {layer: stored for layer in linears(model) for stored in _stored_name(model, layer)}
    for name, mixture in experts.mixtures(model).items():
        names |= _expert_names(model, name, mixture)
    return names


def _stored_name(model: PreTrainedModel, layer: str) -> list[str]:
    marker = torch.empty(0, device="meta")
    try:
        found = as_stored(model, {f"{layer}.weight": marker})
    except Exception:  # a conversion that computes has no use for the marker
        return []
    return [name.removesuffix(".weight") for name, tensor in found.items() if tensor is marker]


def _expert_names(model: PreTrainedModel, name: str, mixture: experts.Mixture) -> Iterator[tuple[str, str]]:
    """Follows numbered values through the family's conversion. Where it keeps experts stacked, the names are ours."""
    count = len(mixture.down_proj)
    for stack, parts in experts.stacks(mixture).items():
        layers = [f"{index}.{part}" for index in range(count) for part in parts]
        numbers = torch.arange(len(layers)).view(count, -1, 1)
        found = as_stored(model, {f"{name}.{stack}": numbers.mT if experts.is_transposed(mixture) else numbers})
        if len(found) == len(layers):
            yield from ((f"{name}.{layers[int(x)]}", stored.removesuffix(".weight")) for stored, x in found.items())
        else:
            prefix = next(iter(as_stored(model, {f"{name}.0": numbers}))).removesuffix(".0")
            yield from ((f"{name}.{layer}", f"{prefix}.{layer}") for layer in layers)


def read(
    empty: PreTrainedModel, folder: Path, load: Callable[[dict[str, Tensor]], PreTrainedModel], expand: bool
) -> PreTrainedModel:
    """Returns the model that `load` makes of the folder's tensors. `empty` is the same on the meta device.

    Unless they are to be expanded, FP4 matrices pass through `load` as placeholders that take no memory.
    """
    tensors, weights = checkpoint.read_tensors(folder)
    dtype, stacked = empty.config.dtype or torch.bfloat16, _take_experts(empty, weights, folder)

    def room(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype) if expand else torch.full([1], torch.nan, dtype=dtype).expand(shape)

    for name, layers in stacked.items():
        for stack in experts.stacks(mixture := empty.get_submodule(name)):
            tensors[f"{name}.{stack}"] = tensor = room(*getattr(mixture, stack).shape)
            for part, views in experts.matrices(mixture, stack, tensor).items():
                for index, view in enumerate(views):
                    if layers[f"{index}.{part}"].shape != view.shape:
                        raise InputError(f"{folder}: {name} does not have the shape that config.json gives it.")
                    if expand:
                        view.copy_(layers[f"{index}.{part}"].expand())
    is_transposed, by_address = any(isinstance(part, Conv1D) for part in empty.modules()), {}
    for name, weight in weights.items():
        tensor = room(*weight.shape).copy_(weight.expand()) if expand else room(*weight.shape)
        tensors[f"{name}.weight"], by_address[tensor.data_ptr()] = tensor.T if is_transposed else tensor, weight
    model = load(tensors)
    if expand:
        return model
    _put_in(model, by_address, stacked)
    if by_address and any(parameter.isnan().any() for parameter in model.parameters()):
        return read(empty, folder, load, expand=True)  # the family has cut up or joined an FP4 matrix
    return model


def _take_experts(
    empty: PreTrainedModel, weights: dict[str, FP4Weight], folder: Path
) -> dict[str, dict[str, FP4Weight]]:
    """Moves the experts' weights out of `weights`, and returns them by mixture."""
    by_ending = {_in_decoder(name): name for name in weights}
    stacked = {}
    for name, mixture in experts.mixtures(empty).items():
        stored = {layer: by_ending.get(_in_decoder(x)) for layer, x in _expert_names(empty, name, mixture)}
        if found := {layer.removeprefix(f"{name}."): weights.pop(x) for layer, x in stored.items() if x}:
            if len(found) < len(stored):
                raise InputError(f"{folder} has only some experts of {name} in FP4: give a model with all or none.")
            stacked[name] = found
    return stacked


def _in_decoder(name: str) -> str:
    """Drops what stands before the name of a text model's tensor, in a larger model or by itself."""
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model"))


def _put_in(model: nn.Module, by_address: dict[int, FP4Weight], stacked: dict[str, dict[str, FP4Weight]]) -> None:
    """Replaces the placeholders. `by_address` keeps the weights whose placeholder is no layer's whole matrix."""
    for name, layer in linears(model).items():
        address = layer.get_parameter("weight").data_ptr()
        if address in by_address and by_address[address].shape == shape_of(layer):
            model.set_submodule(name, StoredFP4(by_address.pop(address), getattr(layer, "bias", None)))
    for name, layers in stacked.items():
        experts.split(mixture := model.get_submodule(name))
        for layer_name, weight in layers.items():
            mixture.set_submodule(layer_name, StoredFP4(weight, None))
