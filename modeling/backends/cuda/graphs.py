"""CUDA graphs for decode steps and short prefills: one launch for a whole pass, over the prefix cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from modeling.backends.cuda.inputs import Inputs
from modeling.backends.cuda.stack import Stack
from modeling.tree.batch import Batch, Layout
from modeling.tree.branches import ROOM

Replay = Callable[[], Tensor]  # its result is overwritten by the next replay of any graph
Capture = Callable[[Callable[[], Tensor]], Replay]


@dataclass(frozen=True)
class Buckets:
    """A batch is padded to the next of these sizes. Above the last, a pass takes so long that launches do not count."""

    replies: tuple[int, ...] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
    tokens: tuple[int, ...] = (16, 32, 48, *range(64, 320, 32), *range(320, 1025, 64))


class Graphs:
    def __init__(self, stack: Stack, inputs: Inputs, cached_tokens: int, buckets: Buckets, capture: Capture) -> None:
        """Captures every size now. That overwrites slot 0, so the cache must be empty."""
        self._stack, self._inputs = stack, inputs
        self._places = max(buckets.tokens[-1], cached_tokens + ROOM * buckets.replies[-1] if cached_tokens else 0)
        inputs.reserve(max(buckets.tokens[-1], buckets.replies[-1]), self._places)
        self._sizes = {False: buckets.tokens, True: buckets.replies if cached_tokens else ()}  # by whether it decodes
        self._replays: dict[tuple[bool, int], Replay] = {}
        zero = np.zeros(1, np.int64)
        for decodes, sizes in self._sizes.items():
            one_token = Batch(zero, zero, Layout(zero, zero, zero + 1), np.zeros((3, 1), np.int64) if decodes else None)
            for size in reversed(sizes):  # the smaller ones reuse the memory of the larger
                loaded = inputs.load(one_token.padded(size))
                self._replays[decodes, size] = capture(functools.partial(stack.compute, loaded))

    def __call__(self, batch: Batch) -> Tensor:
        decodes = batch.runs is not None
        size = next((size for size in self._sizes[decodes] if size >= len(batch)), None)
        if size is None or len(batch.layout) > self._places:
            return self._stack(batch)
        self._inputs.load(batch.padded(size))
        return self._replays[decodes, size]()[: len(batch)].clone()
