"""Runs token paths through a transformers decoder: as one prefix tree, or each path by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import EngineSettings
from modeling.attention import IMPLEMENTATION, Attend, TiledAttention, TreePass
from modeling.cpu.attention import CpuAttention
from modeling.cpu.layer import shorten_layers
from modeling.prefix_cache import PrefixCache
from modeling.recurrent import Leaves, run_paths_apart
from modeling.tree import Path, Tree, pack

# Each is tested against its plain forward and backward pass. Any other family runs path by path.
TREE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma3_text", "gpt2")


def takes_trees(config: Any) -> bool:
    causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    return causal and config.model_type in TREE_FAMILIES


@dataclass(frozen=True)
class Hidden:
    states: Tensor  # [tokens, hidden], from the last layer
    rows: list[np.ndarray]  # for each path, where its tokens are in `states`


class Backbone(nn.Module):
    def __init__(self, decoder: Any, device: torch.device, share_prefixes: bool = True) -> None:
        super().__init__()
        self.decoder, self.device = decoder, device
        self.shares_prefixes = share_prefixes and takes_trees(decoder.config)
        self.recurrent = self.shares_prefixes and run_paths_apart(decoder)
        if self.shares_prefixes:
            decoder.config._attn_implementation = IMPLEMENTATION
            shorten_layers(decoder)
        self.cache: PrefixCache | None = None
        self.tokens_computed = 0  # ever, padding left out
        self._attention: Any = TiledAttention
        self._graphs: Any = None

    @property
    def schedule(self) -> str:
        return "prefix" if self.shares_prefixes else "plain"

    def accelerate(self, engine: EngineSettings) -> None:
        """Turns on what only suits inference: the prefix cache, the CPU's kernels and the GPU's options."""
        if not self.shares_prefixes:
            return
        if self.device.type == "cpu" and self._head_size() % 8 == 0:
            self._attention = CpuAttention
        if self.device.type == "cuda" and (engine.tree_kernel or engine.cuda_graphs):
            from modeling.gpu.attention import KernelAttention
            from modeling.gpu.graphs import Graphs

            self._attention = KernelAttention
            if engine.cuda_graphs and not self.recurrent:
                self._graphs = Graphs(self._decode, self.device)
        if engine.prefix_cache_mb and not (self.recurrent or self._graphs):
            self.cache = PrefixCache(engine.prefix_cache_mb << 20, self._token_bytes())

    def _head_size(self) -> int:
        config = self.decoder.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def _token_bytes(self) -> int:
        config = self.decoder.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        itemsize = 4 if self.device.type == "cpu" else self.decoder.dtype.itemsize
        return (2 * config.num_hidden_layers * heads * self._head_size() + config.hidden_size) * itemsize

    def forward(self, paths: Sequence[Path]) -> Hidden:
        if not self.shares_prefixes:
            return self._plain(paths)
        tree = pack(paths)
        if self.cache and len(tree) <= self.cache.capacity:
            return Hidden(self._cached(tree, self.cache), tree.rows)
        everything = np.arange(len(tree))
        if self._graphs and self._graphs.fits(tree):
            self.tokens_computed += len(tree)
            return Hidden(self._graphs.run(tree), tree.rows)
        attend: Attend = self._attention(tree, everything, everything, self.device)
        leaves = Leaves(tree, self.device) if self.recurrent else None
        return Hidden(self._compute(tree, everything, TreePass(attend, leaves=leaves)), tree.rows)

    def _cached(self, tree: Tree, cache: PrefixCache) -> Tensor:
        slots, fresh = cache.claim(tree)
        if len(fresh):
            targets = self._tensor(slots[fresh])
            try:
                attend = self._attention(tree, fresh, slots, self.device)
                tree_pass = TreePass(attend, lambda name, values: cache.store(name, targets, values))
                cache.store("states", targets, self._compute(tree, fresh, tree_pass))
            except BaseException:
                cache.clear()  # slots were claimed and never filled
                raise
        return cache.pool("states")[self._tensor(slots)]

    def _compute(self, tree: Tree, fresh: np.ndarray, tree_pass: TreePass) -> Tensor:
        self.tokens_computed += len(fresh)
        return self._decode(self._tensor(tree.tokens[fresh]), self._tensor(tree.positions[fresh]), tree_pass)

    def _decode(self, tokens: Tensor, positions: Tensor, tree_pass: TreePass) -> Tensor:
        output = self.decoder(tokens[None], position_ids=positions[None], use_cache=False, tree=tree_pass)
        return output.last_hidden_state[0]

    def _plain(self, paths: Sequence[Path]) -> Hidden:
        lengths = np.array([len(path) for path in paths])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.zeros(mask.shape, dtype=np.int64)
        tokens[mask] = np.concatenate(paths)
        self.tokens_computed += int(lengths.sum())
        output = self.decoder(self._tensor(tokens), attention_mask=self._tensor(mask), use_cache=False)
        rows = [index * mask.shape[1] + np.arange(length) for index, length in enumerate(lengths)]
        return Hidden(output.last_hidden_state.flatten(0, 1), rows)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)
