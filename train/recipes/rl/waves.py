"""The prefix schedule: one forward and one backward pass for the prompts, and the replies in waves.

A wave reads the prompts' keys, values and states as constants, and is differentiated and freed at once. What it owes
them gathers at that boundary, so memory does not grow with the number of replies.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.kinds.chat.model import reply_states
from modeling.kinds.chat.render import Turn
from modeling.network.backbone import Backbone
from modeling.tree.batch import Batch
from modeling.tree.packing import pack

Boundary = dict[Hashable, Tensor]  # for the prompts' tokens: keys and values by loop and layer, and "states"
Terms = dict[str, Tensor]


class Waves:
    def __init__(self, backbone: Backbone, turns: Sequence[Turn], wave_tokens: int, unshared: bool) -> None:
        """Divides the turns into waves. With `unshared`, the baseline, each turn computes its own prompt."""
        self._backbone, self._unshared = backbone, unshared
        self._waves = list(_divide(turns, wave_tokens, unshared))
        # A single wave makes one tree with its prompts.
        prompts = sorted({turn.path[: turn.start] for turn in turns}) if self._waves[1:] and not unshared else []
        self._prompts = pack(prompts)
        self._prompt_rows = dict(zip(prompts, self._prompts.rows, strict=True))

    @torch.no_grad()
    def map(self, work: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Joins the results of all waves.

        `work` gets a wave's states [tokens, loops, hidden], and their place among all the replies' tokens.
        """
        boundary = self._boundary()
        return torch.cat([work(self._states(turns, boundary), place) for turns, place in self._waves])

    def sum(self, work: Callable[[Tensor, slice], Terms], parameters: Sequence[Tensor]) -> Terms:
        """Returns the terms over all waves.

        One backward pass from their `loss` gives `parameters` the whole gradient.
        """
        boundary = self._boundary()
        constants = {name: tensor.detach().requires_grad_() for name, tensor in boundary.items()}
        inputs, gathered = [*constants.values(), *parameters], defaultdict[int, Tensor | int](int)
        totals = defaultdict[str, Tensor | int](int)
        for turns, place in self._waves[:-1]:
            terms = work(self._states(turns, constants), place)
            with self._backbone.backend.autocast(False):
                gradients = torch.autograd.grad(terms["loss"], inputs, allow_unused=True)
            for index, gradient in enumerate(gradients):
                if gradient is not None:
                    gathered[index] += gradient
            for name, term in terms.items():
                totals[name] += term.detach()
        turns, place = self._waves[-1]  # it stays in the graph, and goes backward with the prompts
        terms = {name: term + totals[name] for name, term in work(self._states(turns, boundary), place).items()}
        targets = [*boundary.values(), *parameters]
        if gathered:
            terms["loss"] = terms["loss"] + _Gathered.apply([*gathered.values()], *(targets[i] for i in gathered))
        return terms

    def _boundary(self) -> Boundary:
        if not len(tree := self._prompts):
            return {}
        open_: list[Boundary] = [{}]  # emptied afterwards: rematerialisation calls `keep` again

        def keep(name: Hashable, values: Tensor) -> Tensor:
            for boundary in open_:
                boundary[name] = values
            return values

        keep("states", self._backbone.compute(Batch.of(tree), keep, loops=True))
        return open_.pop()

    def _states(self, turns: Sequence[Turn], boundary: Boundary) -> Tensor:
        if not boundary:
            return reply_states(self._backbone, turns, self._unshared, loops=True)
        tree, device = pack([turn.path[:-1] for turn in turns]), self._backbone.device
        slots = np.full(len(tree), -1)  # of each token: among the prompts', then among this wave's own
        for turn, row in zip(turns, tree.rows, strict=True):
            slots[row[: turn.start]] = self._prompt_rows[turn.path[: turn.start]]
        fresh, states = np.flatnonzero(slots < 0), boundary["states"]
        slots[fresh] = len(self._prompts) + np.arange(len(fresh))
        if len(fresh):
            batch = Batch.of(tree, fresh, slots)
            own = self._backbone.compute(batch, lambda name, values: torch.cat([boundary[name], values]), loops=True)
            states = torch.cat([states, own])
        rows = np.concatenate([row[turn.start - 1 :] for turn, row in zip(turns, tree.rows, strict=True)])
        return states[torch.as_tensor(slots[rows], device=device)]


def _divide(turns: Sequence[Turn], most: int, unshared: bool) -> Iterator[tuple[list[Turn], slice]]:
    wave: list[Turn] = []
    cost = start = stop = 0
    for turn in turns:
        tokens = len(turn.path if unshared else turn.reply)
        if wave and cost + tokens > most:
            yield wave, slice(start, stop)
            wave, cost, start = [], 0, stop
        wave.append(turn)
        cost, stop = cost + tokens, stop + len(turn.reply)
    yield wave, slice(start, stop)


class _Gathered(torch.autograd.Function):
    """Computes zero, with the given gradient for each of the tensors."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return gradients[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient.mul_(scale) for gradient in ctx.gradients)
