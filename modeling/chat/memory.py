"""What the engine remembers of its paths between steps, within a size in bytes."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from modeling.backbone import Backbone
from modeling.prefix_cache import PrefixCache
from modeling.tree import Path


class Memory(Protocol):
    capacity: int  # tokens
    shares_prompts: bool  # whether the samples of a request hold their prompt once

    def known(self, path: Path) -> int:
        """How many of the path's first tokens need no computing."""

    def last_states(self, paths: Sequence[Path]) -> Tensor: ...

    def clear(self) -> None: ...


class TreeMemory:
    """The prefix cache. Nothing in it belongs to a request, so no request can leak any of it."""

    shares_prompts = True

    def __init__(self, backbone: Backbone, size_bytes: int) -> None:
        self._backbone, self._cache = backbone, PrefixCache(size_bytes, backbone.token_bytes())
        self.capacity, self.known, self.clear = self._cache.capacity, self._cache.known, self._cache.clear

    def last_states(self, paths: Sequence[Path]) -> Tensor:
        return self._backbone.last_states(paths, self._cache)


class PathMemory:
    """For the families that take no tree: one of transformers' own caches for each path of the last step."""

    shares_prompts = False

    def __init__(self, backbone: Backbone, size_bytes: int) -> None:
        self._backbone, self.capacity = backbone, size_bytes // backbone.token_bytes()
        self._caches: dict[Path, Any] = {}

    def known(self, path: Path) -> int:
        return max((len(old) for old in self._caches if old == path[: min(len(old), len(path) - 1)]), default=0)

    def last_states(self, paths: Sequence[Path]) -> Tensor:
        starts = {path: path[: self.known(path)] for path in paths}
        users, states = Counter(starts.values()), {}
        old, self._caches = self._caches, {}
        for path, start in starts.items():
            users[start] -= 1
            cache = copy.deepcopy(old.get(start)) if users[start] else old.pop(start, None)
            tokens = torch.tensor([path[len(start) :]], device=self._backbone.device)
            output = self._backbone.decoder(tokens, cache=cache, use_cache=True)
            self._backbone.tokens_computed += tokens.shape[1]
            self._caches[path], states[path] = output.cache, output.last_hidden_state[0, -1]
        return torch.stack([states[path] for path in paths])

    def clear(self) -> None:
        self._caches.clear()
