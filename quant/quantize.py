"""Quantises a model block by block. Only one block at a time is in FP32, or on the GPU."""

import copy
import fnmatch
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from conf.errors import InputError
from conf.schema import EngineSettings
from quant import rounding
from quant.layers import TEXT_STREAM, BlockCall, LinearLayer, blocks, linears, matrix, sibling_groups
from quant.nvfp4 import BLOCK, FP4Weight, round_to_nearest
from quant.swap import to_kernels

MIN_ROWS = 64  # narrower layers are gates and routers: little to save, much to lose

METHODS: dict[str, Callable[[Tensor, Tensor, rounding.RoundBlock], FP4Weight]] = {
    "gptq": rounding.gptq,
    "search": rounding.search,
    "nearest": lambda weight, *_: round_to_nearest(weight),
}


class Backend(Protocol):
    """Describes what the quantiser needs of a device."""

    device: torch.device

    def linear(self, layers: Sequence[LinearLayer], engine: EngineSettings, dtype: torch.dtype) -> nn.Linear | None: ...

    def autocast(self, enabled: bool) -> AbstractContextManager[object]: ...

    def calibrating(self) -> AbstractContextManager[object]: ...

    def gram(self, x: Tensor) -> Tensor: ...

    def round_block(
        self, block: Tensor, candidates: Tensor, hessian: Tensor, spread: Tensor
    ) -> tuple[Tensor, Tensor]: ...


def dense_layers(model: nn.Module, keep_dense: Sequence[str]) -> dict[str, str]:
    """Returns the linear layers in the blocks that stay in BF16, each with the reason."""
    layers = {name: x for prefix, block in blocks(model).items() for name, x in linears(block, prefix).items()}
    reasons: dict[str, str] = {}
    for pattern in keep_dense:
        if not (matched := [name for name in layers if _matches(name, pattern)]):
            raise InputError(f"quant.keep_dense: no layer matches '{pattern}'; one is {next(iter(layers))}.")
        reasons |= dict.fromkeys(matched, "named in quant.keep_dense")
    for group in sibling_groups(layers):
        shapes = [matrix(layers[name]).shape for name in group]
        if shapes[0][1] % BLOCK:
            reasons |= dict.fromkeys(group, f"its {shapes[0][1]} inputs are not a multiple of {BLOCK}")
        elif sum(rows for rows, _ in shapes) < MIN_ROWS:
            reasons |= dict.fromkeys(group, f"it has fewer than {MIN_ROWS} outputs")
        elif any(name in reasons for name in group):
            reasons = dict.fromkeys(group, "it is fused with a dense layer") | reasons
    return reasons


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


@torch.no_grad()
def quantize(
    model: nn.Module,
    run: Callable[[], object],
    methods: Sequence[str],
    dense: Sequence[str],
    backend: Backend,
) -> dict[str, dict[str, FP4Weight]]:
    """Returns the FP4 weights by method and layer. `run` passes the calibration data through `model`."""
    states, calls = _record_calls(model, run) if list(methods) != ["nearest"] else ([], {})
    results: dict[str, dict[str, FP4Weight]] = {method: {} for method in methods}
    for prefix, block in blocks(model).items():
        layers = {name: layer for name, layer in linears(block).items() if f"{prefix}.{name}" not in dense}
        groups = sibling_groups(layers)
        hessians = _advance(block, [group[0] for group in groups], states, calls.get(prefix, []), backend)
        for group in groups:
            matrices = [matrix(layers[name]) for name in group]
            joined = torch.cat(matrices).to(backend.device)  # one matrix, so one global scale
            hessian = hessians.get(group[0], torch.eye(joined.shape[1], device=backend.device))
            for method in methods:
                whole = METHODS[method](joined, hessian, backend.round_block).to("cpu")
                parts = (tensor.split([len(m) for m in matrices]) for tensor in (whole.packed, whole.scale))
                for name, packed, scale in zip(group, *parts, strict=True):
                    results[method][f"{prefix}.{name}"] = replace(whole, packed=packed, scale=scale)
    return results


def _record_calls(model: nn.Module, run: Callable[[], object]) -> tuple[list[BlockCall], dict[str, list[BlockCall]]]:
    """Runs the model with its blocks switched off. Blocks may differ in their masks and rotations."""
    named = blocks(model)
    states: list[BlockCall] = []
    calls: dict[str, list[BlockCall]] = {name: [] for name in named}

    def recorder(name: str) -> Callable[..., object]:
        def forward(hidden_states: Tensor, *args: object, **kwargs: object) -> object:
            calls[name].append(call := BlockCall(hidden_states, args, kwargs))
            if name == next(iter(named)):
                states.append(call)
            return call.answer(hidden_states)

        return forward

    try:
        for name, block in named.items():
            block.forward = recorder(name)
        run()
    finally:
        for block in named.values():
            del block.forward
    return states, calls


def _advance(
    block: nn.Module, watched: list[str], states: list[BlockCall], calls: list[BlockCall], backend: Backend
) -> dict[str, Tensor]:
    """Passes `states` through `block`, in place. Returns X.T @ X for the input of each watched layer."""
    hessians: dict[str, Tensor] = {}
    if not calls:
        return hessians
    block = copy.deepcopy(block)
    to_kernels(block, lambda layers: backend.linear(layers, EngineSettings(), torch.float32), fuse=False)
    block.to(backend.device, torch.float32)

    def watch(name: str) -> Callable[..., None]:
        def hook(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            with backend.autocast(False):
                gram = backend.gram(inputs[0].flatten(0, -2).float())
            hessians[name] = hessians[name].add_(gram) if name in hessians else gram

        return hook

    for name in watched:
        block.get_submodule(name).register_forward_pre_hook(watch(name))
    for index, call in enumerate(calls):
        text = {TEXT_STREAM: states[index].kwargs[TEXT_STREAM]} if TEXT_STREAM in call.kwargs else {}
        with backend.calibrating():
            states[index] = BlockCall(states[index].hidden.float(), call.args, call.kwargs | text).through([block])
    return hessians
