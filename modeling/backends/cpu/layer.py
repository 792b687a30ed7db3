"""A Llama-style layer as a dozen kernel calls, in place of some seventy small torch operations."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from modeling.backends.cpu.functions import rms_norm, rotate, swiglu
from modeling.families.table import family_of, window_of
from modeling.private.peft_api import without_lora
from modeling.tree.attention import TreePass
from quant.cpu.linear import CpuLinear
from quant.swap import Sibling

LINEARS = *(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))


def short_forwards(decoder: PreTrainedModel) -> dict[nn.Module, Callable[..., Tensor]]:
    """Returns the short forward pass of each layer whose matrices are all packed."""
    config, forwards = decoder.config, dict[nn.Module, Callable[..., Tensor]]()
    if not family_of(config).cpu_fused or config.hidden_act != "silu":
        return forwards
    for layer in decoder.layers:
        plain_norms = all(
            type(part).__name__.endswith("RMSNorm") for n, part in layer.named_modules() if n.endswith("norm")
        )
        if plain_norms and layer.self_attn.head_dim % 16 == 0 and all(_packed(layer.get_submodule(n)) for n in LINEARS):
            forwards[layer] = _short_forward(layer, config)
    return forwards


def _packed(linear: nn.Module) -> bool:
    inner = without_lora(linear)
    return isinstance(inner.fused if isinstance(inner, Sibling) else inner, CpuLinear)


def _together(*linears: nn.Module) -> Callable[[Tensor], Sequence[Tensor]]:
    if isinstance(first := linears[0], Sibling):
        assert isinstance(first.fused, CpuLinear)
        multiply, widths = first.fused.multiply, first.widths
        return lambda x: multiply(x).split_with_sizes(widths, 1)
    return lambda x: [linear(x) for linear in linears]


def _short_forward(layer: GradientCheckpointingLayer, config: PreTrainedConfig) -> Callable[..., Tensor]:
    attention, mlp, eps = layer.self_attn, layer.mlp, config.rms_norm_eps
    qkv, project = _together(attention.q_proj, attention.k_proj, attention.v_proj), attention.o_proj.forward
    gate_and_up, down = _together(mlp.gate_proj, mlp.up_proj), mlp.down_proj.forward
    before_attention, before_mlp = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
    head_gains = (attention.q_norm.weight, attention.k_norm.weight) if family_of(config).head_norms else None
    dim, scale, window = attention.head_dim, attention.scaling, window_of(attention)

    def forward(hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], tree: TreePass, **_: object) -> Tensor:
        x = hidden.squeeze(0)
        q, k, v = (part.view(len(x), -1, dim) for part in qkv(rms_norm(x, before_attention, eps)))
        if head_gains:
            q, k = rms_norm(q, head_gains[0], eps), rms_norm(k, head_gains[1], eps)
        q, k = rotate(q, *position_embeddings), rotate(k, *position_embeddings)
        x = x + project(tree.attention(attention, q, k, v, scale, window).flatten(1))
        return (x + down(swiglu(*gate_and_up(rms_norm(x, before_mlp, eps))))).unsqueeze(0)

    return forward
