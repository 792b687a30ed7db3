"""Looped models of Ouro's design, under the published config keys and tensor names.

The same layers run `total_ut_steps` times. Every loop ends in the final norm, and the one head can read any of them.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from modeling.private.transformers_api import create_causal_mask, llama

if TYPE_CHECKING:
    from modeling.tree.attention import TreePass


class OuroConfig(transformers.Qwen3Config):
    model_type = "ouro"
    total_ut_steps: int = 4
    mlp_bias: bool = False

    def __post_init__(self, **kwargs: object) -> None:
        if self.use_sliding_window:
            raise ValueError("a looped model with a sliding window is not supported")
        self.use_cache = False  # transformers' cache has no place for loops; Seatrial's prefix cache has
        super().__post_init__(**kwargs)


@dataclass
class LoopedOutput(BaseModelOutputWithPast):
    loop_states: list[Tensor] | None = None


class OuroLayer(llama.LlamaDecoderLayer):
    """Computes Llama's layer, with a second norm on what attention and the MLP each add."""

    def __init__(self, config: OuroConfig, index: int) -> None:
        super().__init__(config, index)
        self.input_layernorm_2 = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm_2 = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, **kwargs: object) -> Tensor:
        attended, _ = self.self_attn(self.input_layernorm(hidden_states), **kwargs)
        hidden_states = hidden_states + self.input_layernorm_2(attended)
        return hidden_states + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(hidden_states)))


class OuroModel(llama.LlamaPreTrainedModel):
    config_class = OuroConfig

    def __init__(self, config: OuroConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(OuroLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = llama.LlamaRotaryEmbedding(config)
        self.early_exit_gate = nn.Linear(config.hidden_size, 1)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        tree: "TreePass | None" = None,
        **_: object,
    ) -> LoopedOutput:
        hidden = self.embed_tokens(input_ids)
        if position_ids is None:
            position_ids = torch.arange(hidden.shape[1], device=hidden.device)[None]
        shared = {
            "attention_mask": create_causal_mask(self.config, hidden, attention_mask, None, position_ids),
            "position_embeddings": self.rotary_emb(hidden, position_ids),
        }
        states = []
        for loop in range(self.config.total_ut_steps):
            own = {"tree": replace(tree, loop=loop)} if tree else {}
            for layer in self.layers:
                hidden = layer(hidden, **shared, **own)
            states.append(hidden := self.norm(hidden))
        return LoopedOutput(last_hidden_state=hidden, loop_states=states)

    def exit_distribution(self, states: Tensor) -> Tensor:
        """Returns each token's chance of leaving at each loop. The last loop takes what the others leave."""
        leave = self.early_exit_gate(states[:, :-1]).squeeze(-1).float().sigmoid()
        ones = leave.new_ones(len(leave), 1)
        return torch.cat([leave, ones], 1) * torch.cat([ones, (1 - leave).cumprod(1)], 1)


class OuroForCausalLM(llama.LlamaForCausalLM):
    config_class = OuroConfig

    def __init__(self, config: OuroConfig) -> None:
        llama.LlamaPreTrainedModel.__init__(self, config)
        self.model = OuroModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


def register() -> None:
    """Makes a checkpoint load through these classes, and never through the code that it comes with."""
    transformers.AutoConfig.register(OuroConfig.model_type, OuroConfig, exist_ok=True)
    transformers.AutoModelForCausalLM.register(OuroConfig, OuroForCausalLM, exist_ok=True)
