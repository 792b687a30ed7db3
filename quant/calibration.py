"""Gathers the Hessian X.T @ X of each layer's inputs on the calibration data, one block after another."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn

from conf.schema import EngineSettings
from quant.layers import TEXT_STREAM, BlockCall, LinearLayer, blocks
from quant.swap import to_kernels

PASS_BYTES = 2 << 30  # of the Hessians that one whole pass gathers

Watched = Mapping[str, Mapping[str, int]]  # by block and then by layer inside it: the width of its inputs
Hessians = Callable[[Watched], Iterator[dict[str, Tensor]]]  # yields each block's; a layer that never ran has none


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


def block_by_block(
    model: nn.Module, run: Callable[[], object], backend: Backend, watched: Watched
) -> Iterator[dict[str, Tensor]]:
    """Serves a model whose blocks pass on their states and nothing else. Only one at a time is on the device.

    `run` passes the calibration data through `model`.
    """
    states, calls = _record_calls(model, run)
    for prefix, stored in blocks(model).items():
        block = copy.deepcopy(stored)
        to_kernels(block, lambda layers: backend.linear(layers, EngineSettings(), torch.float32), fuse=False)
        block.to(backend.device, torch.float32)
        with _watching(block, watched[prefix], backend) as hessians, backend.calibrating():
            for index, call in enumerate(calls[prefix]):
                text = {TEXT_STREAM: states[index].kwargs[TEXT_STREAM]} if TEXT_STREAM in call.kwargs else {}
                states[index] = BlockCall(states[index].hidden.float(), call.args, call.kwargs | text).through([block])
        yield hessians


def in_whole_passes(
    model: nn.Module, run: Callable[[], object], backend: Backend, watched: Watched
) -> Iterator[dict[str, Tensor]]:
    """Serves any loaded model. Each `run` gathers the Hessians of as many blocks as fit in PASS_BYTES."""
    largest = max(sum(4 * width**2 for width in layers.values()) for layers in watched.values())
    names, count = list(watched), max(1, PASS_BYTES // max(1, largest))
    for start in range(0, len(names), count):
        with contextlib.ExitStack() as stack:
            gathered = [
                stack.enter_context(_watching(model.get_submodule(name), watched[name], backend))
                for name in names[start : start + count]
            ]
            run()
        yield from gathered


@contextlib.contextmanager
def _watching(block: nn.Module, names: Mapping[str, int], backend: Backend) -> Iterator[dict[str, Tensor]]:
    hessians: dict[str, Tensor] = {}

    def watch(name: str) -> Callable[..., None]:
        def hook(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs and inputs[0].numel():  # an expert may get no token
                with backend.autocast(False):
                    gram = backend.gram(inputs[0].reshape(-1, names[name]).float())
                hessians[name] = hessians[name].add_(gram) if name in hessians else gram

        return hook

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(block.get_submodule(name).register_forward_pre_hook(watch(name)))
        yield hessians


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
