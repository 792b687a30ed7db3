"""Chooses the layers to quantise, and rounds them one block after another."""

import fnmatch
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from conf.errors import InputError
from quant import rounding
from quant.calibration import Backend, Hessians
from quant.layers import Expert, blocks, linears, matrix, only_multiplies, shape_of, sibling_groups
from quant.nvfp4 import BLOCK, FP4Weight, round_to_nearest

ROUTERS = {"gate", "router"}
MIN_ROWS = 64  # narrower layers are gates and routers: little to save, much to lose

METHODS: dict[str, Callable[[Tensor, Tensor, rounding.RoundBlock], FP4Weight]] = {
    "gptq": rounding.gptq,
    "search": rounding.search,
    "nearest": lambda weight, *_: round_to_nearest(weight),
}


def dense_layers(model: nn.Module, keep_dense: Sequence[str], known: Mapping[str, str] | None = None) -> dict[str, str]:
    """Returns the linear layers in the blocks that stay in BF16, each with the reason. Some are `known`."""
    layers = {name: x for prefix, block in blocks(model).items() for name, x in linears(block, prefix).items()}
    reasons = {name: reason for name, reason in (known or {}).items() if name in layers}
    for pattern in keep_dense:
        if not (matched := [name for name in layers if _matches(name, pattern)]):
            raise InputError(f"quant.keep_dense: no layer matches '{pattern}'; one is {next(iter(layers))}.")
        reasons |= dict.fromkeys(matched, "named in quant.keep_dense")
    has_experts = any("expert" in name for name, _ in model.named_modules())
    for group in sibling_groups(layers):
        shapes = [matrix(layers[name]).shape for name in group]
        if not all(only_multiplies(layers[name]) for name in group):
            reasons |= dict.fromkeys(group, "it does more than multiply")
        elif has_experts and ROUTERS & set(group[0].split(".")):
            reasons |= dict.fromkeys(group, "it routes tokens to experts")
        elif shapes[0][1] % BLOCK:
            reasons |= dict.fromkeys(group, f"its {shapes[0][1]} inputs are not a multiple of {BLOCK}")
        elif sum(rows for rows, _ in shapes) < MIN_ROWS:
            reasons |= dict.fromkeys(group, f"it has fewer than {MIN_ROWS} outputs")
        elif any(name in reasons for name in group):
            reasons = dict.fromkeys(group, "it is fused with a dense layer") | reasons
    for name, mixture in model.named_modules():
        experts = linears(mixture, name) if any(isinstance(part, Expert) for part in mixture.children()) else {}
        if experts.keys() & reasons.keys():  # servers hold all experts of a layer in one format
            reasons = dict.fromkeys(experts, "another layer of its mixture is dense") | reasons
    return reasons


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


@torch.no_grad()
def quantize(
    model: nn.Module, calibration: Hessians, methods: Sequence[str], dense: Sequence[str], backend: Backend
) -> dict[str, dict[str, FP4Weight]]:
    """Returns the FP4 weights by method and layer."""
    left_out = set(dense)
    chosen = {
        prefix: {name: layer for name, layer in linears(block).items() if f"{prefix}.{name}" not in left_out}
        for prefix, block in blocks(model).items()
    }
    watched = {
        prefix: {first: shape_of(layers[first])[1] for first, *_ in sibling_groups(layers)}
        for prefix, layers in chosen.items()
    }
    gathered = itertools.repeat({}) if list(methods) == ["nearest"] else calibration(watched)
    results: dict[str, dict[str, FP4Weight]] = {method: {} for method in methods}
    for (prefix, layers), hessians in zip(chosen.items(), gathered, strict=False):
        for group in sibling_groups(layers):
            matrices = [matrix(layers[name]) for name in group]
            for method in methods:
                rounded = round_together(matrices, hessians.get(group[0]), method, backend)
                results[method] |= {f"{prefix}.{name}": weight for name, weight in zip(group, rounded, strict=True)}
    return results


def round_together(
    matrices: Sequence[Tensor], hessian: Tensor | None, method: str, backend: Backend
) -> list[FP4Weight]:
    """Rounds the matrices of layers that read the same input as one matrix, so that they get one global scale."""
    joined = torch.cat(list(matrices)).to(backend.device)
    hessian = torch.eye(joined.shape[1], device=backend.device) if hessian is None else hessian
    whole = METHODS[method](joined, hessian, backend.round_block).to("cpu")
    parts = (tensor.split([len(m) for m in matrices]) for tensor in (whole.packed, whole.scale))
    return [replace(whole, packed=packed, scale=scale) for packed, scale in zip(*parts, strict=True)]
