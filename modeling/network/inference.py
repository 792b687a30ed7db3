"""Forward passes without gradients: over the prefix cache, and through each shortcut that has proved itself."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from conf.schema import EngineSettings
from modeling.backends.base import Backend, Forward
from modeling.backends.shortcuts import check_close
from modeling.tree.attention import TreePass
from modeling.tree.batch import Batch
from modeling.tree.branches import Branches
from modeling.tree.cache import Cursor, PrefixCache
from modeling.tree.decoder import Decoder, probe_paths
from modeling.tree.packing import Tree, pack

STATES = "states"  # the cache's pool of final states
PROBE_TOKENS = 32  # a cache must hold so many for the check of a shortcut


class Inference:
    def __init__(self, decoder: Decoder, backend: Backend, engine: EngineSettings, cache: PrefixCache | None) -> None:
        """Checks, compiles and captures all that later passes need."""
        self.cache, self._decoder, self._backend = cache, decoder, backend
        self._branches: Branches | None = None
        with torch.inference_mode(False), torch.no_grad():  # what is made here outlives any inference mode
            self.attention = backend.attention(decoder.heads, engine)
            self._forward: Forward = self._through_layers
            if not cache or cache.capacity >= PROBE_TOKENS:
                expected = functools.cache(lambda: self._probe(self._through_layers))
                check = functools.partial(self._check, expected, engine)
                self._forward = backend.stack(decoder, cache, self.attention, engine, check) or self._forward

    def compute(self, batch: Batch) -> Tensor:
        """Returns the states of all tokens. It is for an `Inference` without a cache."""
        self._decoder.tokens_computed += len(batch)
        return self._forward(self._decoder.prepared(batch))

    def prefill(self, tree: Tree, wanted: np.ndarray | slice = slice(None)) -> Tensor:
        """Returns the states of the `wanted` tokens. Only what the cache lacks is computed; `tree` must fit in it."""
        assert self.cache
        try:
            slots, batch = self.cache.admit(tree)
            if len(batch):
                self._run(batch)
        except BaseException:
            self.cache.clear()  # slots were claimed and never filled
            raise
        return self.cache.pool(STATES)[self._backend.tensor(slots[wanted])]

    def decode(self, cursors: Sequence[Cursor], tokens: Sequence[int]) -> Tensor:
        """Extends each cursor by its token, and returns those tokens' states. After an error, clear the cache.

        A cursor may stand several times in a row.
        """
        assert self.cache
        counts = Counter(cursors)
        if not (self._branches and self._branches.has_room_for(counts)):
            self._branches = Branches(list(counts))
        slots = [self.cache.extend(cursor, token) for cursor, token in zip(cursors, tokens, strict=True)]
        return self._run(self.cache.stepping(self._branches.grow(tokens, slots, list(counts.values())), cursors))

    def _run(self, batch: Batch) -> Tensor:
        assert self.cache
        self._decoder.tokens_computed += len(batch)
        targets = self._backend.tensor(batch.targets)  # first, since a copy to a GPU waits for all that is queued
        self.cache.store(STATES, targets, states := self._forward(self._decoder.prepared(batch)))
        return states

    def _through_layers(self, batch: Batch) -> Tensor:
        store = None
        if cache := self.cache:
            targets = self._backend.tensor(batch.targets)
            store = lambda name, values: cache.store(name, targets, values)  # noqa: E731
        return self._decoder.states(batch, TreePass(self.attention(batch), store))

    def _check(self, expected: Callable[[], list[Tensor]], engine: EngineSettings, forward: Forward) -> None:
        for reference, found in zip(expected(), self._probe(forward), strict=True):
            check_close(found, reference, exact=engine.activations == "fp32")

    def _probe(self, forward: Forward) -> list[Tensor]:
        """Returns the states of a tree, of a tree that is partly cached, and of two decode steps."""
        paths = probe_paths(self._decoder.module.config.vocab_size)
        kept = self._forward, self._decoder.tokens_computed
        self._forward = forward
        try:
            if not self.cache:
                return [self.compute(Batch.of(pack(paths)))]
            found = [self.prefill(pack(paths[:1])), self.prefill(pack(paths))]
            cursors = [*self.cache.follow(paths[0], [(), ()]), *self.cache.follow(paths[-1], [()])]
            return found + [self.decode(cursors, paths[0][step : step + 3]) for step in range(2)]
        finally:
            self._forward, self._decoder.tokens_computed = kept
            if self.cache:
                self.cache.clear()
