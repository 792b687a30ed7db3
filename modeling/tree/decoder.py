"""A transformers decoder as the prefix tree sees it: its sizes, and one pass through its own layers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from modeling.families.table import loop_count, recurrent_layers
from modeling.tree.attention import Heads, TreePass
from modeling.tree.batch import Batch
from modeling.tree.packing import Path


@dataclass(eq=False)
class Decoder:
    module: PreTrainedModel
    device: torch.device
    tokens_computed: int = 0  # ever, padding left out
    select_adapters: Callable[[Batch], Batch] | None = None  # takes their numbers off the tokens, before a pass
    embed: Callable[[Batch], dict[str, Tensor]] | None = None  # gives the inputs of a pass that holds pictures

    def prepared(self, batch: Batch) -> Batch:
        return self.select_adapters(batch) if self.select_adapters else batch

    @property
    def dtype(self) -> torch.dtype:
        """Returns the type of its activations.

        Matrices may be stored in a narrower one, but the gains of norms are not.
        """
        gains = [parameter for parameter in self.module.parameters() if parameter.dim() == 1]
        return gains[-1].dtype if gains else torch.float32

    @property
    def heads(self) -> Heads:
        return Heads(*_head_sizes(self.module.config), self.dtype)

    @property
    def token_bytes(self) -> int:
        return cached_values(self.module.config) * self.dtype.itemsize

    @property
    def state_bytes(self) -> int:
        """Returns what its recurrent layers know after one token."""
        config = self.module.config
        values = config.linear_num_value_heads * config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        tail_bytes = (config.linear_conv_kernel_dim - 1) * channels * self.dtype.itemsize
        return recurrent_layers(config) * (values * config.linear_key_head_dim * torch.float32.itemsize + tail_bytes)

    def states(self, batch: Batch, tree_pass: TreePass, loops: bool = False) -> Tensor:
        """Returns the states of the batch's tokens. `tree_pass` supplies the keys and values of the others."""
        tokens, positions = (torch.as_tensor(x, device=self.device)[None] for x in (batch.tokens, batch.positions))
        inputs = self.embed(batch) if self.embed else {"input_ids": tokens, "position_ids": positions}
        recurrence = {"recurrence": batch.recurrence} if batch.recurrence else {}
        return last_states(self.module(**inputs, use_cache=False, tree=tree_pass, **recurrence), loops)


def _head_sizes(config: PreTrainedConfig) -> tuple[int, int, int]:
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, dim


def cached_values(config: PreTrainedConfig) -> int:
    """Returns how many numbers a cache holds for one token."""
    try:
        _, kv_heads, dim = _head_sizes(config)
        layers = config.num_hidden_layers - recurrent_layers(config)
        return 2 * layers * loop_count(config) * kv_heads * dim + config.hidden_size
    except (AttributeError, TypeError, ValueError, RuntimeError):  # it has no attention, or other sizes in each layer
        return (2 * getattr(config, "num_hidden_layers", 1) + 1) * config.hidden_size


def last_states(output: BaseModelOutputWithPast, loops: bool) -> Tensor:
    """Returns [tokens, hidden], or with `loops` [tokens, loops, hidden]."""
    if not loops:
        return output.last_hidden_state.flatten(0, 1)
    return torch.stack(output.get("loop_states", [output.last_hidden_state]), 2).flatten(0, 1)


def probe_paths(vocabulary: int) -> list[Path]:
    """Returns the few inputs on which a shortcut is held against the plain path: two branches and a second root."""
    tokens = tuple(np.random.default_rng(0).integers(vocabulary, size=18).tolist())
    return [tokens[:10], tokens[:6] + tokens[10:15], tokens[15:]]
