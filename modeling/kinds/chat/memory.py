"""What the engine remembers of its paths between steps, within a size in bytes."""

import copy
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from conf.schema import EngineSettings
from modeling.backends.shortcuts import ROUNDED, DisagreementError, typical_error
from modeling.families.table import family_of
from modeling.network.backbone import Backbone
from modeling.network.inference import STATES, Inference
from modeling.tree.cache import Cursor
from modeling.tree.decoder import probe_paths
from modeling.tree.packing import Path, pack

Place = TypeVar("Place")

CACHE_ERROR = 0.01  # relative, with FP32 states


class Memory(Protocol[Place]):
    """Keeps what the engine has computed. A `Place` is where a running reply stands in it."""

    capacity: int  # tokens
    shares_prompts: bool  # whether the samples of a request hold their prompt once
    place_tokens: int  # a place takes as much room again as so many tokens

    @property
    def takes_chunks(self) -> bool:
        """Returns whether a prompt can be computed a part at a time."""

    def known(self, path: Path) -> int:
        """Returns how many of the path's first tokens need no computing."""

    def prefill(self, paths: Sequence[Path]) -> Tensor:
        """Returns the state of each path's last token."""

    def follow(self, prompt: Path, replies: list[Path]) -> list[Place]:
        """Returns a place at the end of each reply to `prompt`. The last `prefill` must have had those paths."""

    def decode(self, places: Sequence[Place], tokens: Sequence[int]) -> Tensor:
        """Moves each place on by its token, and returns those tokens' states.

        For an engine that drafts, a place may stand several times in a row.
        """

    def retreat(self, place: Place, tokens: int) -> None:
        """Takes back the place's last tokens. Only an engine that drafts needs it."""

    def states(self, path: Path) -> Tensor:
        """Returns the state of each token of a path that a place stands on."""

    def release(self, place: Place) -> None: ...

    def clear(self) -> None:
        """Forgets everything, and every place with it."""


class TreeMemory:
    """Uses the prefix cache. A reply holds its tokens while it runs; afterwards they are there for any request."""

    shares_prompts = takes_chunks = True

    def __init__(self, backbone: Backbone, size_bytes: int, engine: EngineSettings) -> None:
        self._backbone, self._engine = backbone, engine
        self._cache = cache = backbone.new_cache(size_bytes, generates=True)
        self.capacity, self.follow, self.release, self.clear = cache.capacity, cache.follow, cache.release, cache.clear
        self.retreat, self.known, self.place_tokens = cache.retreat, cache.known, cache.cursor_tokens

    @functools.cached_property
    def _inference(self) -> Inference:
        """It is made for the first request, which in a replica is its warm-up.

        Many models are loaded and never generate.
        """
        return self._backbone.inference(self._engine, self._cache)

    def prefill(self, paths: Sequence[Path]) -> Tensor:
        tree = pack(paths)
        return self._inference.prefill(tree, np.array([row[-1] for row in tree.rows]))

    def decode(self, places: Sequence[Cursor], tokens: Sequence[int]) -> Tensor:
        return self._inference.decode(places, tokens)

    def states(self, path: Path) -> Tensor:
        return self._cache.pool(STATES)[self._cache.find(path)]


@dataclass
class Sequel:
    """Holds the tokens so far, and one of transformers' own caches of them."""

    path: Path = ()
    cache: Cache | None = None


class PathMemory:
    """Serves the families that take no tree. Where a family's own cache fails its check, each step computes all."""

    shares_prompts, place_tokens = False, 0

    def __init__(self, backbone: Backbone, size_bytes: int) -> None:
        self._backbone, self.capacity = backbone, size_bytes // backbone.token_bytes
        self._sequels: dict[Path, Sequel] = {}  # of the last prefill's paths
        self._uses: Counter[Path] = Counter()  # how often it had each

    @functools.cached_property
    def _caches(self) -> bool:
        return self._passes("model's own cache", (4, 1, 1, 1, 1, 1, 1))

    @functools.cached_property
    def takes_chunks(self) -> bool:
        return self._caches and self._passes("chunked prefill", (3, 2, 3, 2))

    def _passes(self, name: str, steps: Sequence[int]) -> bool:
        """Returns whether a path that is computed in such `steps` gets the states of one whole pass."""
        config, ends = self._backbone.decoder.config, np.cumsum(steps)
        path = probe_paths(config.vocab_size)[0]
        if (padding := getattr(config, "pad_token_id", None)) in range(config.vocab_size):
            path = (path[0], int(padding or 0), *path[2:])  # some families leave it out when they count positions

        def check(sequel: Sequel) -> None:
            found = torch.stack([self._extend(sequel, path[len(sequel.path) : end]) for end in ends])
            error = typical_error(found[1:], self._backbone([path]).states[ends[1:] - 1])
            if not error <= (CACHE_ERROR if found.dtype == torch.float32 else ROUNDED):
                raise DisagreementError(f"it differs from a whole pass by {error:.2g}")

        with self._backbone.uncounted():
            return self._backbone.backend.shortcuts.attempt(name, Sequel, check) is not None

    def known(self, path: Path) -> int:
        starts = self._sequels if self.takes_chunks else ()
        return max((len(old) for old in starts if old == path[: min(len(old), len(path) - 1)]), default=0)

    def prefill(self, paths: Sequence[Path]) -> Tensor:
        starts = {path: path[: self.known(path)] for path in paths}
        old, users, states = self._sequels, Counter(starts.values()), {}
        self._sequels, self._uses = {}, Counter(paths)
        for path, start in starts.items():
            self._sequels[path] = _take(old, users, start) if start else Sequel()
            states[path] = self._advance(self._sequels[path], path[len(start) :])
        return torch.stack([states[path] for path in paths])

    def follow(self, prompt: Path, replies: list[Path]) -> list[Sequel]:
        return [_take(self._sequels, self._uses, prompt + reply) for reply in replies]

    def decode(self, places: Sequence[Sequel], tokens: Sequence[int]) -> Tensor:
        return torch.stack([self._advance(sequel, (token,)) for sequel, token in zip(places, tokens, strict=True)])

    def retreat(self, place: Sequel, tokens: int) -> None:
        raise NotImplementedError("Not every family's cache can be taken back, so these families get no drafts.")

    def states(self, path: Path) -> Tensor:
        return self._backbone([path]).states

    def release(self, place: Sequel) -> None:
        pass  # nothing here refers to it

    def clear(self) -> None:
        self._sequels.clear()

    def _advance(self, sequel: Sequel, tokens: Path) -> Tensor:
        if self._caches:
            self._backbone.count(len(tokens))
            return self._extend(sequel, tokens)
        sequel.path += tokens
        return self._backbone([sequel.path]).states[-1]

    def _extend(self, sequel: Sequel, tokens: Path) -> Tensor:
        input_ids = self._backbone.backend.tensor(np.array([tokens]))
        places = len(sequel.path) + torch.arange(len(tokens), device=input_ids.device)[None]
        options = {"position_ids": places} if family_of(self._backbone.decoder.config).needs_positions else {}
        output = self._backbone.decoder(input_ids=input_ids, cache=sequel.cache, use_cache=True, **options)
        sequel.path, sequel.cache = sequel.path + tokens, output.cache
        return output.last_hidden_state[0, -1]


def _take(sequels: dict[Path, Sequel], users: Counter[Path], path: Path) -> Sequel:
    """Returns the path's sequel to its last user, and a copy to the others."""
    users[path] -= 1
    return copy.deepcopy(sequels[path]) if users[path] else sequels.pop(path)
