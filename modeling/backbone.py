"""Runs token paths through a transformers decoder: as one prefix tree, or each path by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import EngineSettings
from modeling.attention import IMPLEMENTATION, TiledAttention, TreePass
from modeling.cpu.attention import CpuAttention
from modeling.cpu.layer import shorten_layers
from modeling.cpu.stack import Stack, is_stackable
from modeling.prefix_cache import PrefixCache
from modeling.recurrent import Leaves, run_paths_apart
from modeling.tree import Path, Tree, pack

# Each is tested against its plain forward and backward pass. Any other family runs path by path.
TREE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma3_text", "gpt2", "ouro")


def takes_trees(config: Any) -> bool:
    causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    return causal and config.model_type in TREE_FAMILIES


def caches_trees(config: Any) -> bool:
    """Whether a path can go on from stored keys and values alone. A recurrent layer has a state besides."""
    return takes_trees(config) and "linear_attention" not in (getattr(config, "layer_types", None) or ())


@dataclass(frozen=True)
class Hidden:
    states: Tensor  # from the last layer: [tokens, hidden], or [tokens, loops, hidden] on request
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
        on_cpu = self.shares_prefixes and device.type == "cpu" and self._head_size() % 8 == 0
        self._quick_attention: Any = CpuAttention if on_cpu else TiledAttention  # takes no gradient
        self._graphs: Any = None
        self._stacks: dict[PrefixCache, Stack | None] = {}

    @property
    def schedule(self) -> str:
        return "prefix" if self.shares_prefixes else "plain"

    def accelerate(self, engine: EngineSettings) -> None:
        """Turns on what only suits inference: the prefix cache, the CPU's kernels and the GPU's options."""
        if not self.shares_prefixes:
            return
        if self.device.type == "cuda" and (engine.tree_kernel or engine.cuda_graphs):
            from modeling.gpu.attention import KernelAttention
            from modeling.gpu.graphs import Graphs

            self._quick_attention = KernelAttention
            if engine.cuda_graphs and not self.recurrent:
                self._graphs = Graphs(self._decode, self.device)
        self._attention = self._quick_attention
        if engine.prefix_cache_mb and not (self.recurrent or self._graphs):
            self.cache = PrefixCache(engine.prefix_cache_mb << 20, self.token_bytes())

    def _head_size(self) -> int:
        config = self.decoder.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def token_bytes(self) -> int:
        """What a cache holds for one token."""
        config = self.decoder.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        itemsize = 4 if self.device.type == "cpu" else self.decoder.dtype.itemsize
        layers = config.num_hidden_layers * getattr(config, "total_ut_steps", 1)
        return (2 * layers * heads * self._head_size() + config.hidden_size) * itemsize

    def forward(self, paths: Sequence[Path], apart: bool = False, loops: bool = False) -> Hidden:
        """`apart` computes a shared prefix once for each path. `loops` asks for the states after each loop."""
        if not self.shares_prefixes:
            return self._plain(paths, loops)
        tree = pack(paths, apart)
        if self.cache and len(tree) <= self.cache.capacity and not (apart or loops):
            slots = self._fill(tree, self.cache)
            return Hidden(self.cache.pool("states")[self._tensor(slots)], tree.rows)
        if self._graphs and self._graphs.fits(tree) and not loops:
            self.tokens_computed += len(tree)
            return Hidden(self._graphs.run(tree), tree.rows)
        everything = np.arange(len(tree))
        attend = self._attention(tree, everything, everything, self.device)
        leaves = Leaves(tree, self.device) if self.recurrent else None
        return Hidden(self.compute(tree, everything, TreePass(attend, leaves=leaves), loops), tree.rows)

    def last_states(self, paths: Sequence[Path], cache: PrefixCache) -> Tensor:
        """Of each path's last token. Only what `cache` lacks is computed, and the paths must fit in it."""
        slots = self._fill(tree := pack(paths), cache)
        return cache.pool("states")[self._tensor(slots[[row[-1] for row in tree.rows]])]

    def _fill(self, tree: Tree, cache: PrefixCache) -> np.ndarray:
        slots, fresh = cache.claim(tree)
        if len(fresh):
            try:
                cache.store("states", self._tensor(slots[fresh]), self._compute_into(cache, tree, fresh, slots))
            except BaseException:
                cache.clear()  # slots were claimed and never filled
                raise
        return slots

    def _compute_into(self, cache: PrefixCache, tree: Tree, fresh: np.ndarray, slots: np.ndarray) -> Tensor:
        if cache not in self._stacks:
            self._stacks[cache] = Stack(self.decoder, cache) if is_stackable(self.decoder) else None
        if stack := self._stacks[cache]:
            self.tokens_computed += len(fresh)
            return stack(tree, fresh, slots)
        attend, targets = self._quick_attention(tree, fresh, slots, self.device), self._tensor(slots[fresh])
        return self.compute(tree, fresh, TreePass(attend, lambda name, values: cache.store(name, targets, values)))

    def compute(self, tree: Tree, fresh: np.ndarray, tree_pass: TreePass, loops: bool = False) -> Tensor:
        """The states of the `fresh` tokens. `tree_pass` supplies the keys and values of the others."""
        self.tokens_computed += len(fresh)
        return self._decode(self._tensor(tree.tokens[fresh]), self._tensor(tree.positions[fresh]), tree_pass, loops)

    def _decode(self, tokens: Tensor, positions: Tensor, tree_pass: TreePass, loops: bool = False) -> Tensor:
        return _states(self.decoder(tokens[None], position_ids=positions[None], use_cache=False, tree=tree_pass), loops)

    def _plain(self, paths: Sequence[Path], loops: bool) -> Hidden:
        lengths = np.array([len(path) for path in paths])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.zeros(mask.shape, dtype=np.int64)
        tokens[mask] = np.concatenate(paths)
        self.tokens_computed += int(lengths.sum())
        output = self.decoder(self._tensor(tokens), attention_mask=self._tensor(mask), use_cache=False)
        rows = [index * mask.shape[1] + np.arange(length) for index, length in enumerate(lengths)]
        return Hidden(_states(output, loops), rows)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _states(output: Any, loops: bool) -> Tensor:
    if not loops:
        return output.last_hidden_state.flatten(0, 1)
    return torch.stack(output.get("loop_states", [output.last_hidden_state]), 2).flatten(0, 1)
