"""A Llama-style layer as a dozen kernel calls, in place of some seventy small torch operations."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from modeling.attention import TreePass
from modeling.cpu.rows import rms_norm, rotate, swiglu
from quant.cpu.linear import CpuLinear
from quant.swap import Sibling

FAMILIES = "llama", "mistral", "qwen2", "qwen3"


def fuse_layers(decoder: Any) -> None:
    """Each layer whose products are all packed and joined gets the short way. The others stay as they are."""
    if decoder.config.model_type not in FAMILIES or decoder.config.hidden_act != "silu":
        return
    for layer in decoder.layers:
        attention, mlp = layer.self_attn, layer.mlp
        joined = isinstance(attention.q_proj, Sibling) and isinstance(mlp.gate_proj, Sibling)
        packed = isinstance(attention.o_proj, CpuLinear) and isinstance(mlp.down_proj, CpuLinear)
        if joined and packed and attention.head_dim % 16 == 0:
            layer.forward = _short_forward(layer, decoder.config)


def _short_forward(layer: Any, config: Any) -> Callable[..., Tensor]:
    attention, mlp, eps = layer.self_attn, layer.mlp, config.rms_norm_eps
    qkv, project = attention.q_proj.fused.multiply, attention.o_proj.multiply
    gate_and_up, down = mlp.gate_proj.fused.multiply, mlp.down_proj.multiply
    before_attention, before_mlp = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
    head_gains = (attention.q_norm.weight, attention.k_norm.weight) if config.model_type == "qwen3" else None
    window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
    dim, scale = attention.head_dim, attention.scaling
    heads = [width // dim for width in attention.q_proj.widths]

    def forward(hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], tree: TreePass, **_: Any) -> Tensor:
        tokens = hidden.shape[1]
        q, k, v = qkv(rms_norm(hidden, before_attention, eps)).view(tokens, -1, dim).split_with_sizes(heads, 1)
        if head_gains:
            q, k = rms_norm(q, head_gains[0], eps), rms_norm(k, head_gains[1], eps)
        rotate(q, *position_embeddings)
        rotate(k, *position_embeddings)
        hidden = project(tree.attention(attention, q, k, v, scale, window).view(1, tokens, -1)).add_(hidden)
        return hidden.add_(down(swiglu(gate_and_up(rms_norm(hidden, before_mlp, eps))[0])))

    return forward
