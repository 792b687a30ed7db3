"""Finds a model's blocks and linear layers, and tells which of them read the same input."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quant.linear import PackedLinear
from quant.nvfp4 import FP4Weight

OTHER_MODALITY = re.compile(r"audio|image_embed|vision")  # some decoders hold such encoders
TEXT_STREAM = "encoder_hidden_states"
# Servers fuse these, and then keep one global scale for all of them.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z"))


class StoredFP4(nn.Module):
    """Holds a quantised Linear as a checkpoint holds it. It does not compute: `swap.to_kernels` replaces it."""

    weight_packed: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor
    bias: Tensor | None

    def __init__(self, weight: FP4Weight, bias: Tensor | None) -> None:
        super().__init__()
        for name, tensor in (weight.tensors() | {"bias": bias}).items():
            self.register_buffer(name, None if tensor is None else tensor.detach())

    @property
    def fp4(self) -> FP4Weight:
        return FP4Weight(self.weight_packed, self.weight_scale, self.weight_global_scale)


class Expert(nn.Module):
    """Holds the linear layers of one expert in a mixture."""


LinearLayer: TypeAlias = nn.Linear | Conv1D | StoredFP4


@dataclass(frozen=True)
class BlockCall:
    """Holds what a model passes to a block. A two-stream block also takes and returns the text's states."""

    hidden: Tensor
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def on(self, hidden: Tensor) -> "BlockCall":
        return replace(self, hidden=hidden)

    def answer(self, hidden: Tensor) -> Tensor | tuple[object, Tensor]:
        """Returns `hidden`, in the form that the model expects back."""
        return hidden if self.kwargs.get(TEXT_STREAM) is None else (self.kwargs[TEXT_STREAM], hidden)

    def through(self, stack: Iterable[nn.Module]) -> "BlockCall":
        """Returns the call for the block after `stack`."""
        call = self
        for block in stack:
            out = block(call.hidden, *call.args, **call.kwargs)
            if isinstance(out, tuple):
                text, hidden = out
                call = BlockCall(hidden, call.args, call.kwargs | {TEXT_STREAM: text})
            else:
                call = call.on(out)
        return call


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the part that turns tokens into states. For some families `get_decoder` finds a head, or nothing."""
    candidates = [model.get_decoder(), *(model.children() if model.can_generate() else ())]
    inner = next((part for part in candidates if isinstance(part, PreTrainedModel) and part is not model), None)
    return model if inner is None else decoder_of(inner)


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the repeated layers of a transformer, by name: the members of its decoder's largest ModuleList."""
    inside = set((decoder_of(model) if isinstance(model, PreTrainedModel) else model).modules())
    lists = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.ModuleList) and part in inside]
    lists = [(name, part) for name, part in lists if not OTHER_MODALITY.search(name)] or lists
    name, largest = max(lists, key=lambda item: sum(map(torch.numel, item[1].state_dict().values())))
    return {f"{name}.{index}": block for index, block in enumerate(largest)}


def linears(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    kinds = nn.Linear, Conv1D, StoredFP4
    return {name: child for name, child in module.named_modules(prefix=prefix) if isinstance(child, kinds)}


def matrix(linear: nn.Module) -> Tensor:
    """Returns the weights of a dense layer as [out, in]. GPT-2 stores them the other way round."""
    weight = linear.get_parameter("weight").detach()
    return weight if isinstance(linear, nn.Linear) else weight.T


def shape_of(linear: nn.Module) -> tuple[int, ...]:
    return linear.fp4.shape if isinstance(linear, StoredFP4) else tuple(matrix(linear).shape)


@torch.no_grad()
def only_multiplies(linear: nn.Module) -> bool:
    """Returns whether a kernel can stand in for the layer. A subclass of Linear may do more, as some routers do."""
    if not isinstance(linear, nn.Linear) or isinstance(linear, PackedLinear) or linear.weight.is_meta:
        return True
    if type(linear).forward is nn.Linear.forward:
        return True
    x = torch.linspace(-1, 1, 2 * linear.in_features).to(linear.weight).view(2, -1)
    try:
        found, expected = linear(x).float(), nn.functional.linear(x, linear.weight, linear.bias).float()
        return found.shape == expected.shape and bool((found - expected).norm() <= 0.01 * expected.norm())
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return False


def sibling_groups(layers: Mapping[str, nn.Module]) -> list[list[str]]:
    """Splits the layers' names into groups that read the same input, each in the order of `layers`."""
    groups = defaultdict(list)
    for name, layer in layers.items():
        parent, _, leaf = name.rpartition(".")
        groups[parent, next((family for family in SIBLINGS if leaf in family), leaf), shape_of(layer)[1]].append(name)
    return list(groups.values())
