"""The insides of PEFT's LoRA layers, which it does not promise to keep. `tests/test_private_apis.py` checks them."""

from peft import PeftModel
from peft.tuners import lora
from torch import Tensor, nn


def without_lora(layer: nn.Module) -> nn.Module:
    """Returns the layer that a LoRA layer wraps, or any other layer as it is."""
    return layer.base_layer if isinstance(layer, lora.Linear) else layer


def lora_factors(decoder: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns A and the transpose of B, with its scale, for each layer that has plain LoRA."""
    return {
        name: (layer.lora_A["default"].weight, layer.lora_B["default"].weight.T.float() * layer.scaling["default"])
        for name, layer in decoder.named_modules()
        if isinstance(layer, lora.Linear)
    }


def set_dropout(adapted: PeftModel, enabled: bool) -> None:
    for module in adapted.modules():
        if isinstance(module, lora.LoraLayer):
            module.lora_dropout.train(enabled)


def with_fast_lora(adapted: PeftModel) -> PeftModel:
    """Gives plain LoRA layers a forward pass without PEFT's copy of the input and its two passes over the update."""
    for layer in adapted.modules():
        plain = type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values())
        if plain and isinstance(layer.base_layer, nn.Linear):
            layer.forward = _add_in_place.__get__(layer)
    return adapted


def _add_in_place(layer: lora.Linear, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    out = layer.base_layer(rows)
    for name, down in layer.lora_A.items():
        inputs = layer.lora_dropout[name](rows).to(out.dtype)
        low = nn.functional.linear(inputs, down.weight.to(out.dtype)) * layer.scaling[name]
        out.addmm_(low.to(out.dtype), layer.lora_B[name].weight.T.to(out.dtype))
    return out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])
