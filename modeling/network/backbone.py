"""Runs token paths through a transformers decoder: as one prefix tree, or each path by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from conf.schema import EngineSettings
from modeling.backends.base import Backend
from modeling.families.encoders import is_encoder
from modeling.families.table import takes_trees
from modeling.network.inference import Inference
from modeling.network.vision import Scene
from modeling.private.transformers_api import use_attention
from modeling.tree.attention import IMPLEMENTATION, Attention, Store, TiledAttention, TreePass
from modeling.tree.batch import Batch
from modeling.tree.cache import PrefixCache
from modeling.tree.decoder import Decoder, last_states, probe_paths
from modeling.tree.packing import Path, Tree, length_groups, pack
from modeling.tree.recurrent import Recurrence, take_trees
from modeling.tree.snapshots import RecurrentCache

LEAST_CACHE_MB = 256  # of `engine.prefix_cache_mb`, where it is unset
PASS_TOKENS = 48  # one more pass through an encoder takes about as long as so many more tokens in a pass


@dataclass(frozen=True)
class Hidden:
    states: Tensor  # from the last layer: [tokens, hidden], or [tokens, loops, hidden] on request
    rows: list[np.ndarray]  # for each path, where its tokens are in `states`


class Backbone(nn.Module):
    def __init__(
        self, decoder: PreTrainedModel, backend: Backend, share_prefixes: bool = True, pads: bool = True
    ) -> None:
        """Paths that share no prefix run as one padded batch, or without `pads` one at a time."""
        super().__init__()
        self._pads = pads
        self.sorts = pads and is_encoder(decoder.config)  # paths of like length then share a pass
        self.decoder, self.backend, self.device = decoder, backend, backend.device
        self._decoder = Decoder(decoder, backend.device)
        self.shares_prefixes = share_prefixes and takes_trees(decoder.config)
        self.recurrent = self.shares_prefixes and take_trees(decoder)
        self._scene: Scene | None = None
        self._inference: Inference | None = None
        plain: Attention = functools.partial(TiledAttention, device=self.device)
        self._attention = self._training_attention = plain
        if self.shares_prefixes:
            use_attention(decoder.config, IMPLEMENTATION)
            backend.fuse_layers(self._decoder, self._probe)

    @property
    def schedule(self) -> str:
        return "prefix" if self.shares_prefixes else "plain"

    @property
    def cache(self) -> PrefixCache | None:
        return self._inference.cache if self._inference else None

    @property
    def dtype(self) -> torch.dtype:
        return self._decoder.dtype

    @property
    def token_bytes(self) -> int:
        """Returns what a cache holds for one token."""
        return self._decoder.token_bytes

    @property
    def tokens_computed(self) -> int:
        return self._decoder.tokens_computed

    def use_adapters(self, select: Callable[[Batch], Batch]) -> None:
        """From now on, each token of a path names its adapter."""
        self._decoder.select_adapters = select

    def count(self, tokens: int) -> None:
        self._decoder.tokens_computed += tokens

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Keeps the tokens of a check out of `tokens_computed`."""
        before = self.tokens_computed
        yield
        self._decoder.tokens_computed = before

    @contextlib.contextmanager
    def seeing(self, scene: Scene | None) -> Iterator[None]:
        """Lets the paths of the block's passes hold the scene's pictures."""
        self._scene = scene
        try:
            yield
        finally:
            self._scene = self._decoder.embed = None

    def new_cache(self, size_bytes: int, generates: bool = False) -> PrefixCache:
        if self.recurrent:
            return RecurrentCache(size_bytes, self.token_bytes, self._decoder.state_bytes, generates)
        return PrefixCache(size_bytes, self.token_bytes)

    def accelerate(self, engine: EngineSettings) -> None:
        """Turns on what only suits inference: the prefix cache, and the backend's shortcuts."""
        if not self.shares_prefixes:
            return
        if engine.prefix_cache_mb is None:
            size = self.backend.cache_bytes(self.token_bytes, LEAST_CACHE_MB)
        else:
            size = engine.prefix_cache_mb << 20
        self._inference = self.inference(engine, self.new_cache(size) if size else None)
        self._attention = self._inference.attention

    def accelerate_training(self, engine: EngineSettings) -> None:
        """Passes without gradients stay on the plain path, so that a reloaded model can repeat them exactly."""
        if self.shares_prefixes:
            self._training_attention = self.backend.training_attention(self._decoder.heads, engine)

    def inference(self, engine: EngineSettings, cache: PrefixCache | None) -> Inference:
        return Inference(self._decoder, self.backend, engine, cache)

    def forward(self, paths: Sequence[Path], unshared: bool = False, loops: bool = False) -> Hidden:
        """Returns the paths' states.

        `unshared` computes a shared prefix once for each path. `loops` asks for the states after each loop.
        """
        if self.sorts:
            return self._by_length(paths)
        if not self.shares_prefixes:
            return self._padded(paths, loops) if self._pads and not self._scene else self._one_by_one(paths, loops)
        tree = pack(paths, unshared)
        self._decoder.embed = self._scene.in_tree(tree) if self._scene else None
        if self._inference and not loops:
            if not self.cache:
                return Hidden(self._inference.compute(self._whole(tree)), tree.rows)
            if len(tree) <= self.cache.capacity and not unshared:
                return Hidden(self._inference.prefill(tree), tree.rows)
        return Hidden(self.compute(self._whole(tree), loops=loops), tree.rows)

    def _whole(self, tree: Tree) -> Batch:
        return replace(Batch.of(tree), recurrence=Recurrence(tree.parents())) if self.recurrent else Batch.of(tree)

    def compute(self, batch: Batch, store: Store | None = None, loops: bool = False) -> Tensor:
        """Returns the states of the batch's tokens. `store` adds the keys and values of the others to theirs."""
        self.count(len(batch))
        attention = self._training_attention if torch.is_grad_enabled() else self._attention
        return self._decoder.states(self._decoder.prepared(batch), TreePass(attention(batch), store), loops)

    @torch.no_grad()
    def _probe(self) -> Tensor:
        batch = self._whole(pack(probe_paths(self.decoder.config.vocab_size)))
        return self._decoder.states(batch, TreePass(TiledAttention(batch, self.device)))

    def _by_length(self, paths: Sequence[Path]) -> Hidden:
        """Computes each different path once, with little padding."""
        distinct = sorted(set(paths), key=lambda path: (len(path), path))
        parts, rows = list[Tensor](), dict[Path, np.ndarray]()
        for start, stop in length_groups([len(path) for path in distinct], PASS_TOKENS):
            part, offset = self._padded(distinct[start:stop], loops=False), sum(map(len, parts))
            rows |= {path: offset + row for path, row in zip(distinct[start:stop], part.rows, strict=True)}
            parts.append(part.states)
        return Hidden(torch.cat(parts), [rows[path] for path in paths])

    def _one_by_one(self, paths: Sequence[Path], loops: bool) -> Hidden:
        ends = np.cumsum([len(path) for path in paths])
        states = torch.cat([self._padded([path], loops).states for path in paths])
        return Hidden(states, np.split(np.arange(ends[-1]), ends[:-1]))

    def _padded(self, paths: Sequence[Path], loops: bool) -> Hidden:
        lengths = np.array([len(path) for path in paths])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.zeros(mask.shape, dtype=np.int64)
        tokens[mask] = np.concatenate(paths)
        self.count(int(lengths.sum()))
        inputs = {"input_ids": self.backend.tensor(tokens), "attention_mask": self.backend.tensor(mask).long()}
        if self._scene:
            inputs = self._scene.in_path(tokens[0])
        output = self.decoder(**inputs, use_cache=False)
        rows = [index * mask.shape[1] + np.arange(length) for index, length in enumerate(lengths)]
        return Hidden(last_states(output, loops), rows)
