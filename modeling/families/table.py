"""The one table of families. A family is a `model_type` of transformers; one that is not here takes the plain path."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Family:
    trees: bool = True  # it computes a prefix tree in one pass, and a test holds that against its plain pass
    recurrent: bool = False  # it may have Gated DeltaNet layers, whose state is handed on at a branch
    needs_positions: bool = False  # it does not count the tokens in its own cache
    cpu_fused: bool = False  # the CPU backend has fused layers for it
    cuda_fused: bool = False  # the CUDA backend has fused layers and graphs for it

    # How its layers differ from Llama's, which the fused layers must know.
    head_norms: bool = False  # queries and keys are normalised for each head
    window_in_config: bool = False  # one sliding window holds for all layers
    gemma_layers: bool = False  # it has four norms with gains of 1 + weight, and rotates by the type of the layer
    activation_key: str = "hidden_act"


FAMILIES = {
    "llama": Family(cpu_fused=True, cuda_fused=True),
    "mistral": Family(cpu_fused=True, cuda_fused=True, window_in_config=True),
    "qwen2": Family(cpu_fused=True, cuda_fused=True),
    "qwen3": Family(cpu_fused=True, cuda_fused=True, head_norms=True),
    "qwen3_5_text": Family(recurrent=True),
    "gemma3_text": Family(cuda_fused=True, head_norms=True, gemma_layers=True, activation_key="hidden_activation"),
    "gpt2": Family(),
    "ouro": Family(),
    "bamba": Family(trees=False, needs_positions=True),
}


def family_of(config: PreTrainedConfig) -> Family:
    return FAMILIES.get(config.model_type, Family(trees=False))


def takes_trees(config: PreTrainedConfig) -> bool:
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    return is_causal and family_of(config).trees


def recurrent_layers(config: PreTrainedConfig) -> int:
    return config.layer_types.count("linear_attention") if family_of(config).recurrent else 0


def loop_count(config: PreTrainedConfig) -> int:
    """Returns how often a token passes through the layers. Only a looped model has more than one pass."""
    return getattr(config, "total_ut_steps", 1)


def max_positions(config: PreTrainedConfig, default: int) -> int:
    """Returns the longest path that a model takes, or `default` if it has no limit."""
    keys = "max_position_embeddings", "max_seq_len", "max_target_positions"
    return next((most for key in keys if isinstance(most := getattr(config, key, None), int) and most > 0), default)


def window_of(attention: Any) -> int | None:
    """Returns the sliding window of a layer's attention module."""
    owner = attention.config if family_of(attention.config).window_in_config else attention
    return getattr(owner, "sliding_window", None)
