"""A Llama-style layer as a dozen kernel calls, in place of some seventy small torch operations."""

from collections.abc import Callable, Sequence
from typing import Any

from peft.tuners import lora
from torch import Tensor

from modeling.backends.cpu.functions import rms_norm, rotate, swiglu
from modeling.tree.attention import TreePass, window_of
from quant.cpu.linear import CpuLinear
from quant.swap import Sibling

FAMILIES = "llama", "mistral", "qwen2", "qwen3"
PRODUCTS = *(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))


def short_forwards(decoder: Any) -> dict[Any, Callable[..., Tensor]]:
    """Returns the short forward pass of each layer whose matrices are all packed."""
    config, forwards = decoder.config, dict[Any, Callable[..., Tensor]]()
    if config.model_type not in FAMILIES or config.hidden_act != "silu":
        return forwards
    for layer in decoder.layers:
        plain_norms = all(
            type(part).__name__.endswith("RMSNorm") for n, part in layer.named_modules() if n.endswith("norm")
        )
        if (
            plain_norms
            and layer.self_attn.head_dim % 16 == 0
            and all(_packed(layer.get_submodule(n)) for n in PRODUCTS)
        ):
            forwards[layer] = _short_forward(layer, config)
    return forwards


def _packed(product: Any) -> bool:
    inner = product.base_layer if isinstance(product, lora.Linear) else product
    return isinstance(inner.fused if isinstance(inner, Sibling) else inner, CpuLinear)


def _together(*products: Any) -> Callable[[Tensor], Sequence[Tensor]]:
    if isinstance(first := products[0], Sibling):
        assert isinstance(first.fused, CpuLinear)
        multiply, widths = first.fused.multiply, first.widths
        return lambda x: multiply(x).split_with_sizes(widths, 1)
    return lambda x: [product(x) for product in products]


def _short_forward(layer: Any, config: Any) -> Callable[..., Tensor]:
    attention, mlp, eps = layer.self_attn, layer.mlp, config.rms_norm_eps
    qkv, project = _together(attention.q_proj, attention.k_proj, attention.v_proj), attention.o_proj.forward
    gate_and_up, down = _together(mlp.gate_proj, mlp.up_proj), mlp.down_proj.forward
    before_attention, before_mlp = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
    head_gains = (attention.q_norm.weight, attention.k_norm.weight) if config.model_type == "qwen3" else None
    dim, scale, window = attention.head_dim, attention.scaling, window_of(attention)

    def forward(hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], tree: TreePass, **_: Any) -> Tensor:
        x = hidden.squeeze(0)
        q, k, v = (part.view(len(x), -1, dim) for part in qkv(rms_norm(x, before_attention, eps)))
        if head_gains:
            q, k = rms_norm(q, head_gains[0], eps), rms_norm(k, head_gains[1], eps)
        q, k = rotate(q, *position_embeddings), rotate(k, *position_embeddings)
        x = x + project(tree.attention(attention, q, k, v, scale, window).flatten(1))
        return (x + down(swiglu(*gate_and_up(rms_norm(x, before_mlp, eps))))).unsqueeze(0)

    return forward
