"""Skips a transformer's blocks on some sampling steps, and the ways to do so that need no training.

The transformer's own input and output layers always run.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quant.layers import BlockCall, blocks

KEPT_STEPS = 3


class Kept(NamedTuple):
    """Holds what the blocks took and gave on a full step."""

    step: int
    before: Tensor
    after: Tensor


Shortcut = Callable[[BlockCall, Sequence[Kept], int], Tensor]  # takes the last full steps and the number of this one


@contextmanager
def in_place_of_blocks(transformer: nn.Module, compute: Callable[[BlockCall], Tensor]) -> Iterator[None]:
    """Makes `transformer` call `compute` once where it would call its blocks in turn."""

    def stand_in(hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        call = BlockCall(hidden_states, args, kwargs)
        return call.answer(compute(call))

    name = next(name for name, child in transformer.named_children() if isinstance(child, nn.ModuleList))
    vars(transformer)[name] = [stand_in]  # found before the registered modules, which stay as they are
    try:
        yield
    finally:
        del vars(transformer)[name]


def taylor(order: int, residual: bool = False) -> Shortcut:
    """Extrapolates the blocks' output by the polynomial through the last full steps. Order 0 uses it again as it is.

    With `residual`, only what the blocks add to their input is extrapolated.
    """

    def shortcut(call: BlockCall, kept: Sequence[Kept], step: int) -> Tensor:
        points = kept[-order - 1 :]
        total = call.hidden if residual else torch.zeros_like(call.hidden)
        for point in points:
            weight = math.prod((step - x.step) / (point.step - x.step) for x in points if x is not point)  # Lagrange's
            total = total.add(point.after - point.before if residual else point.after, alpha=weight)
        return total

    return shortcut


class Skipping:
    """Holds the state of one sampling run. With guidance, a step calls the transformer more than once."""

    def __init__(
        self, transformer: nn.Module, full_steps: Collection[int] = (), shortcut: Shortcut | None = None
    ) -> None:
        """Without a shortcut, every step is full."""
        self._blocks, self._full_steps, self._shortcut = list(blocks(transformer).values()), full_steps, shortcut
        self._kept: dict[int, list[Kept]] = {}  # for each call of a step
        self.step = self._calls = 0

    def __call__(self, call: BlockCall) -> Tensor:
        kept, self._calls = self._kept.setdefault(self._calls, []), self._calls + 1
        if self._shortcut and self.step not in self._full_steps:
            return self._shortcut(call, kept, self.step)
        kept[:] = *kept[1 - KEPT_STEPS :], Kept(self.step, call.hidden, call.through(self._blocks).hidden)
        return kept[-1].after

    def end_step(self, *_: object) -> dict[str, Tensor]:
        self.step, self._calls = self.step + 1, 0
        return {}


def best_steps(steps: int, count: int, error: Callable[[tuple[int, ...]], float]) -> tuple[int, ...]:
    """Returns `count` full steps, the first among them. From even gaps, it moves them while that lowers the error."""
    errors: dict[tuple[int, ...], float] = {}
    best, before = tuple(index * steps // count for index in range(count)), None
    while best != before:
        before = best
        for index in range(1, count):
            for stop, shift in ((stop, shift) for stop in (index + 1, count) for shift in (-1, 1)):
                moved = (*best[:index], *(step + shift for step in best[index:stop]), *best[stop:])
                if len(set(moved)) == count and moved[-1] < steps:
                    errors |= {tried: error(tried) for tried in {best, moved} - errors.keys()}
                    best = min(best, moved, key=errors.__getitem__)
    return best
