"""A whole decoder at ten launches a layer: four matmuls, two for attention, and four in between.

It calls each linear layer as it is, so FP4 weights and adapters work alike. It takes no gradient.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from modeling.backends.cuda import layers
from modeling.backends.cuda.inputs import Inputs, Loaded
from modeling.families.table import family_of, window_of
from modeling.tree.batch import Batch
from modeling.tree.cache import PrefixCache
from modeling.tree.decoder import Decoder
from quant.checks import require

ACTIVATIONS = {"silu": False, "gelu_pytorch_tanh": True}  # whether it is GELU


def is_stackable(decoder: PreTrainedModel) -> bool:
    if not family_of(decoder.config).cuda_fused or _activation(decoder.config) not in ACTIVATIONS:
        return False
    plain_norms = all(type(x).__name__.endswith("RMSNorm") for n, x in decoder.named_modules() if n.endswith("norm"))
    # These two change their angles with the longest position, which they read back from the device.
    return plain_norms and not any(word in str(decoder.rotary_emb.rope_type) for word in ("dynamic", "longrope"))


def _activation(config: PreTrainedConfig) -> str:
    return getattr(config, family_of(config).activation_key)


@dataclass(frozen=True)
class Layer:
    module: GradientCheckpointingLayer
    before_attention: Tensor  # the FP32 gains of its norms
    of_heads: layers.Gains
    after_attention: Tensor | None
    before_mlp: Tensor
    after_mlp: Tensor | None
    rotation: tuple[str, ...]  # Gemma rotates by the type of the layer


class Stack:
    def __init__(self, decoder: Decoder, cache: PrefixCache | None) -> None:
        self._module, self._heads, self._cache = decoder.module, decoder.heads, cache
        config = decoder.module.config
        self._is_gemma, self._eps = family_of(config).gemma_layers, config.rms_norm_eps
        self._gelu = ACTIVATIONS[_activation(config)]
        self._layers = [self._describe(layer) for layer in decoder.module.layers]
        self._final_gain = self._gain(decoder.module.norm)
        self._inputs = Inputs(self._heads, decoder.device)

    def __call__(self, batch: Batch) -> Tensor:
        return self.compute(self._inputs.load(batch))

    def compute(self, batch: Loaded) -> Tensor:
        """Returns the final states. It reads nothing back from the device, so a graph can capture it."""
        x, eps = self._module.embed_tokens(batch.tokens), self._eps
        angles = {
            rotation: [part.contiguous() for part in self._module.rotary_emb(x, batch.positions[None], *rotation)]
            for rotation in {layer.rotation for layer in self._layers}
        }
        delta, delta_gain = None, None
        for layer in self._layers:
            own, mlp = layer.module.self_attn, layer.module.mlp
            normed = layers.add_norm(x, delta, delta_gain, layer.before_attention, eps)
            qkv, pools = [own.q_proj(normed), own.k_proj(normed), own.v_proj(normed)], self._pools(own, x)
            require(batch.attend.slot_count <= len(pools[0]), "the cache must have a row for each slot")
            q = layers.rotate_store(qkv, pools, batch.targets, angles[layer.rotation], layer.of_heads, eps)
            mixed = batch.attend(q, pools[0], pools[1], own.scaling, window_of(own))
            normed = layers.add_norm(x, own.o_proj(mixed.flatten(1)), layer.after_attention, layer.before_mlp, eps)
            delta = mlp.down_proj(layers.gated(mlp.gate_proj(normed), mlp.up_proj(normed), self._gelu))
            delta_gain = layer.after_mlp
        return layers.add_norm(x, delta, delta_gain, self._final_gain, eps)

    def _pools(self, attention: nn.Module, x: Tensor) -> list[Tensor]:
        """Returns where a layer's keys and values lie. Without a cache, that is room for this pass alone."""
        shape = self._heads.keys, self._heads.dim
        if not self._cache:
            return [x.new_empty(len(x), *shape) for _ in "kv"]
        like = x.new_empty(0, *shape)
        return [self._cache.reserve((0, id(attention), name), like) for name in "kv"]

    def _describe(self, layer: GradientCheckpointingLayer) -> Layer:
        own, gain = layer.self_attn, self._gain
        first, second = gain(layer.input_layernorm), gain(layer.post_attention_layernorm)
        of_heads = (gain(own.q_norm), gain(own.k_norm)) if family_of(own.config).head_norms else (None, None)
        if not self._is_gemma:
            return Layer(layer, first, of_heads, None, second, None, ())
        before_mlp, after_mlp = gain(layer.pre_feedforward_layernorm), gain(layer.post_feedforward_layernorm)
        return Layer(layer, first, of_heads, second, before_mlp, after_mlp, (own.layer_type,))

    def _gain(self, norm: nn.RMSNorm) -> Tensor:
        weight = norm.weight.detach().to(torch.float32)
        return 1 + weight if self._is_gemma else weight
