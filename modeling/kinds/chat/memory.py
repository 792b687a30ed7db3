"""What the engine remembers of its paths between steps, within a size in bytes."""

import copy
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from conf.schema import EngineSettings
from modeling.network.backbone import Backbone
from modeling.network.inference import Inference
from modeling.tree.cache import Cursor, PrefixCache
from modeling.tree.packing import Path, pack

Place = TypeVar("Place")


class Memory(Protocol[Place]):
    """Keeps what the engine has computed. A `Place` is where a running reply stands in it."""

    capacity: int  # tokens
    shares_prompts: bool  # whether the samples of a request hold their prompt once

    def known(self, path: Path) -> int:
        """Returns how many of the path's first tokens need no computing."""

    def prefill(self, paths: Sequence[Path]) -> Tensor:
        """Returns the state of each path's last token."""

    def follow(self, prompt: Path, replies: list[Path]) -> list[Place]:
        """Returns a place at the end of each reply to `prompt`. The last `prefill` must have had those paths."""

    def decode(self, places: Sequence[Place], tokens: Sequence[int]) -> Tensor:
        """Moves each place on by its token, and returns those tokens' states."""

    def release(self, place: Place) -> None: ...

    def clear(self) -> None:
        """Forgets everything, and every place with it."""


class TreeMemory:
    """Uses the prefix cache. A reply holds its tokens while it runs; afterwards they are there for any request."""

    shares_prompts = True

    def __init__(self, backbone: Backbone, size_bytes: int, engine: EngineSettings) -> None:
        self._backbone, self._engine = backbone, engine
        self._cache = cache = PrefixCache(size_bytes, backbone.token_bytes)
        self.capacity, self.follow, self.release, self.clear = cache.capacity, cache.follow, cache.release, cache.clear

    @functools.cached_property
    def _inference(self) -> Inference:
        """It is made for the first request, which in a replica is its warm-up.

        Many models are loaded and never generate.
        """
        return self._backbone.inference(self._engine, self._cache)

    def known(self, path: Path) -> int:
        return len(self._cache.find(path))

    def prefill(self, paths: Sequence[Path]) -> Tensor:
        tree = pack(paths)
        return self._inference.prefill(tree, np.array([row[-1] for row in tree.rows]))

    def decode(self, places: Sequence[Cursor], tokens: Sequence[int]) -> Tensor:
        return self._inference.decode(places, tokens)


class PathMemory:
    """Serves the families that take no tree. A place is one of transformers' own caches."""

    shares_prompts = False

    def __init__(self, backbone: Backbone, size_bytes: int) -> None:
        self._backbone, self.capacity = backbone, size_bytes // backbone.token_bytes
        self._caches: dict[Path, Cache] = {}  # of the last prefill's paths
        self._uses: Counter[Path] = Counter()  # how often it had each

    def known(self, path: Path) -> int:
        return max((len(old) for old in self._caches if old == path[: min(len(old), len(path) - 1)]), default=0)

    def prefill(self, paths: Sequence[Path]) -> Tensor:
        starts = {path: path[: self.known(path)] for path in paths}
        old, users, states = self._caches, Counter(starts.values()), {}
        self._caches, self._uses = {}, Counter(paths)
        for path, start in starts.items():
            self._caches[path], states[path] = self._advance(_take(old, users, start), path[len(start) :])
        return torch.stack([states[path] for path in paths])

    def follow(self, prompt: Path, replies: list[Path]) -> list[Cache]:
        return [_take(self._caches, self._uses, prompt + reply) for reply in replies]

    def decode(self, places: Sequence[Cache], tokens: Sequence[int]) -> Tensor:
        return torch.stack([self._advance(cache, (token,))[1] for cache, token in zip(places, tokens, strict=True)])

    def release(self, place: Cache) -> None:
        pass  # nothing here refers to it

    def clear(self) -> None:
        self._caches.clear()

    def _advance(self, cache: Cache | None, tokens: Path) -> tuple[Cache, Tensor]:
        output = self._backbone.decoder(self._backbone.backend.tensor(np.array([tokens])), cache=cache, use_cache=True)
        self._backbone.count(len(tokens))
        return output.cache, output.last_hidden_state[0, -1]


def _take(caches: dict[Path, Cache], users: Counter[Path], path: Path) -> Cache:
    """Returns the path's cache to its last user, and a copy to the others."""
    users[path] -= 1
    return copy.deepcopy(caches.get(path)) if users[path] else caches.pop(path, None)
