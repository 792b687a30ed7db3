"""All that a language model does after its decoder, by its own code: it may scale, cap or transform its logits."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from conf.errors import InputError
from quant.layers import decoder_of


class _States(BaseModelOutputWithPast):
    """Stands for the output of any family's decoder. All but the states is absent."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class Head:
    def __init__(self, hf_model: PreTrainedModel) -> None:
        names = {module: name for name, module in hf_model.named_modules()}
        if (layer := hf_model.get_output_embeddings()) is None:
            raise InputError(f"A {hf_model.config.model_type} model has no output layer that Seatrial can find.")
        self._model, self._decoder_name, self.layer_name = hf_model, names[decoder_of(hf_model)], names[layer]
        self.is_bare = self._is_bare()  # the logits are what the output layer makes of the states

    @property
    def others(self) -> list[nn.Module]:
        """Returns the modules beside the output layer that the states may pass through."""
        parts = [part for part in self._model.children() if not isinstance(part, PreTrainedModel)]
        layer = self._model.get_submodule(self.layer_name)
        return [] if self.is_bare else [other for part in parts for other in _all_but(part, layer)]

    def logits(self, states: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
        """Calls the model with its decoder giving `states` [tokens, hidden], and `layer` as its output layer."""
        twin = _shallow_copy(self._model)
        for part in _own_path(twin, self._decoder_name):
            part.forward = lambda *_, **__: _States(last_hidden_state=states[None])
        _own_path(twin, self.layer_name)[-1].forward = layer
        return twin.forward(input_ids=states.new_zeros(1, len(states), dtype=torch.long)).logits[0]

    @torch.no_grad()
    def _is_bare(self) -> bool:
        states, inputs = torch.linspace(-99, 99, 16).view(2, -1), list[Tensor]()
        marker = torch.linspace(-99, 99, 2 * self._model.config.get_text_config().vocab_size).view(1, 2, -1)
        try:
            found = self.logits(states, lambda x: inputs.append(x) or marker.clone())  # type: ignore[func-returns-value]
        except (RuntimeError, ValueError, IndexError):  # some layer has no use for such states
            return False
        return torch.equal(found, marker[0]) and len(inputs) == 1 and torch.equal(inputs[0], states[None].to(inputs[0]))


def _all_but(module: nn.Module, layer: nn.Module) -> list[nn.Module]:
    if layer not in set(module.modules()):
        return [module]
    return [] if module is layer else [other for part in module.children() for other in _all_but(part, layer)]


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    vars(twin)["_modules"] = dict(module._modules)
    return twin


def _own_path(root: nn.Module, name: str) -> list[nn.Module]:
    """Replaces each module on the way to `name` with a shallow copy, and returns the copies."""
    path = [root]
    for part in name.split("."):
        path[-1]._modules[part] = twin = _shallow_copy(path[-1].get_submodule(part))
        path.append(twin)
    return path[1:]
