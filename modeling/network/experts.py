"""Splits a mixture's stacked tensors into linear layers for each expert, which kernels and the quantiser can take."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from modeling.private.transformers_api import activate_expert, finish_expert, is_mixture, is_sorted_mixture
from quant.layers import Expert

Mixture = Any  # one of transformers' modules for experts, which have no common class


def mixtures(model: nn.Module) -> dict[str, Mixture]:
    return {name: module for name, module in model.named_modules() if is_mixture(module)}


def is_transposed(mixture: Mixture) -> bool:
    return getattr(mixture, "is_transposed", True)


def stacks(mixture: Mixture) -> dict[str, tuple[str, ...]]:
    """Returns the names of its stacked tensors, each with the layers that it holds for an expert."""
    first = (
        {"gate_up_proj": ("gate_proj", "up_proj")} if getattr(mixture, "has_gate", True) else {"up_proj": ("up_proj",)}
    )
    return {**first, "down_proj": ("down_proj",)}


def matrices(mixture: Mixture, stack: str, tensor: Tensor) -> dict[str, Tensor]:
    """Returns a view [experts, out, in] of the stacked `tensor` for each layer that it holds."""
    names, tensor = stacks(mixture)[stack], tensor.mT if is_transposed(mixture) else tensor
    if getattr(mixture, "is_concatenated", True):
        return dict(zip(names, tensor.chunk(len(names), 1), strict=True))
    return {name: tensor[:, index :: len(names)] for index, name in enumerate(names)}


def split_all(model: nn.Module) -> None:
    for mixture in mixtures(model).values():
        if hasattr(mixture, "down_proj"):
            split(mixture)


def split(mixture: Mixture) -> None:
    """Gives the mixture a child for each expert. Their weights are views, so nothing is copied."""
    experts = [Expert() for _ in mixture.down_proj]
    for stack in stacks(mixture):
        for name, stacked in matrices(mixture, stack, getattr(mixture, stack).detach()).items():
            for expert, weight in zip(experts, stacked, strict=True):
                expert.add_module(name, layer := nn.Linear(weight.shape[1], len(weight), bias=False, device="meta"))
                layer.weight = nn.Parameter(weight, requires_grad=False)
        delattr(mixture, stack)
    for index, expert in enumerate(experts):
        mixture.add_module(str(index), expert)
    mixture.forward = types.MethodType(_sorted_forward if is_sorted_mixture(mixture) else _forward, mixture)


@contextlib.contextmanager
def hidden(model: nn.Module) -> Iterator[None]:
    """Takes the split experts out for the length of the block. An adapter's targets do not mean their layers."""
    taken = [(m, name, x) for m in mixtures(model).values() for name, x in m.named_children() if isinstance(x, Expert)]
    for mixture, name, _ in taken:
        delattr(mixture, name)
    try:
        yield
    finally:
        for mixture, name, expert in taken:
            mixture.add_module(name, expert)


def _forward(mixture: Mixture, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Takes the states [tokens, hidden], and each token's experts and their weights [tokens, k]."""
    total, (first, last) = torch.zeros_like(hidden_states), stacks(mixture)
    for index in top_k_index.unique().tolist():
        tokens, ranks = (top_k_index == index).nonzero(as_tuple=True)
        expert, x = mixture.get_submodule(str(index)), hidden_states[tokens]
        parts = [expert.get_submodule(name)(x) for name in stacks(mixture)[first]]
        projected = torch.cat(parts, 1) if mixture.is_concatenated else torch.stack(parts, 2).flatten(1)
        out = expert.down_proj(activate_expert(mixture, _with_bias(mixture, first, index, projected)))
        out = finish_expert(mixture, _with_bias(mixture, last, index, out), top_k_index[tokens, ranks])
        total.index_add_(0, tokens, (out * top_k_weights[tokens, ranks, None]).to(total.dtype))
    return total


def _sorted_forward(mixture: Mixture, hidden_states: Tensor) -> Tensor:
    runs = hidden_states.view(mixture.num_experts, -1, hidden_states.shape[-1])
    pairs = ((mixture.get_submodule(str(index)), x) for index, x in enumerate(runs))
    return torch.cat([one.down_proj(mixture.act_fn(one.gate_proj(x)) * one.up_proj(x)) for one, x in pairs])


def _with_bias(mixture: Mixture, stack: str, expert: int, x: Tensor) -> Tensor:
    return x + getattr(mixture, f"{stack}_bias")[expert] if mixture.has_bias else x
