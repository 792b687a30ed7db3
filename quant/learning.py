"""Linear layers whose FP4 codes can be learned, and their first rounding by what matters to the model's outputs."""

import contextlib
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from quant.calibration import Backend
from quant.layers import matrix
from quant.nvfp4 import BLOCK, FP4Weight, round_values

FLOOR = 0.1  # of the mean weight of a token: no token is quite without importance
MOST_MOBILITY = 2.0  # of a row, a column or a layer, against the median one


class _Rounded(torch.autograd.Function):
    """Rounds to multiples of `scale` [N, K/16, 1] on the FP4 grid, and passes the gradient straight through."""

    @staticmethod
    def forward(ctx: object, weight: Tensor, scale: Tensor) -> Tensor:
        return round_values(weight.view(*scale.shape[:2], BLOCK) / scale).mul_(scale).view_as(weight)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class LearnedFP4(nn.Module):
    """Has a real number for each weight, and computes with the nearest FP4 values. Until `rounds`, it is dense.

    A weight is its value times the mobility of its row and of its column. Adam moves all values equally fast, and one
    changed code in a loud channel does more harm than thousands of others can mend.
    """

    def __init__(self, dense: nn.Module) -> None:
        super().__init__()
        self.values, self.bias, self.rounds = nn.Parameter(matrix(dense).float().contiguous()), dense.bias, False
        (rows, columns), ones = self.values.shape, self.values.new_ones
        self.scale, self.global_scale = ones(rows, columns // BLOCK), ones(1)
        self.row_mobility, self.column_mobility = ones(rows, 1), ones(columns)

    def fitted(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("scale", "global_scale", "row_mobility", "column_mobility")}

    @property
    def _step(self) -> Tensor:
        return (self.scale / self.global_scale)[..., None]

    @property
    def weight(self) -> Tensor:
        return (
            _Rounded.apply(self.values * self.row_mobility * self.column_mobility, self._step)
            if self.rounds
            else self.values
        )

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, cast(Tensor | None, self.bias))

    @property
    def fp4(self) -> FP4Weight:
        codes = round_values(self.weight.detach().view(*self.scale.shape, BLOCK) / self._step).flatten(1)
        return FP4Weight.from_values(codes, self.scale, self.global_scale).to("cpu")

    @torch.no_grad()
    def begin_at(self, weight: FP4Weight, row_mobility: Tensor, column_mobility: Tensor) -> None:
        """With mobilities of 1, a change of 1 in a value is about one step between two codes."""
        self.scale.copy_(weight.scale.float())
        self.global_scale.copy_(weight.global_scale)
        self.row_mobility.copy_(row_mobility[:, None] * self._step.median())
        self.column_mobility.copy_(column_mobility)
        self.values.copy_(weight.expand()).div_(self.row_mobility * self.column_mobility)


def _mobility(curvature: Tensor) -> Tensor:
    tiny = torch.finfo(torch.float32).tiny
    return (curvature.median().clamp(min=tiny) / curvature.clamp(min=tiny)).sqrt().clamp(1e-3, MOST_MOBILITY)


class WeightedHessians:
    """Gathers X.T @ X for each layer, with each token weighted by how much the model's outputs depend on it there.

    The weight is the squared gradient of an output drawn from the model itself. On average that is the curvature of
    the KL divergence, which plain calibration takes to be the same for all tokens.
    """

    def __init__(self, layers: Mapping[str, LearnedFP4], groups: list[list[str]], backend: Backend) -> None:
        """The layers of each of the `groups` read the same input."""
        self._layers, self._backend = layers, backend
        self._first = {name: group[0] for group in groups for name in group}
        self.rows = {
            name: layer.values.new_zeros(len(layer.values)) for name, layer in layers.items()
        }  # their part of it
        self.sums = {
            name: layer.values.new_zeros([layer.values.shape[1]] * 2)
            for name, layer in layers.items()
            if name == self._first[name]
        }

    def add(self, logits: Callable[[], Tensor], generator: torch.Generator) -> None:
        """`logits` makes a pass, and returns [outputs, classes]."""
        calls: list[tuple[str, Tensor, Tensor]] = []
        with contextlib.ExitStack() as hooks:
            for name, layer in self._layers.items():
                note = lambda _, inputs, output, name=name: calls.append((name, inputs[0], output))  # noqa: E731
                hooks.enter_context(layer.register_forward_hook(note))
            found = logits()
        chances = torch.rand(len(found), 1, generator=generator).to(found)
        totals = found.detach().softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(totals, chances * totals[:, -1:])[:, 0]
        loss = nn.functional.cross_entropy(found, drawn, reduction="sum")
        gradients = torch.autograd.grad(loss, [output for *_, output in calls], allow_unused=True)
        weights: dict[tuple[str, Tensor], Tensor] = {}  # siblings read the same tensor
        for (name, x, _), gradient in zip(calls, gradients, strict=True):
            if gradient is not None and x.numel():
                squares, key = gradient.float().square().flatten(0, -2), (self._first[name], x)
                self.rows[name] += squares.sum(0)
                weights[key] = weights.get(key, 0) + squares.sum(1)
        for (first, x), weight in weights.items():
            rows = x.detach().float().reshape(len(weight), -1)
            self.sums[first] += self._backend.gram(rows * (weight + FLOOR * weight.mean()).sqrt()[:, None])

    def mobilities(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns, for each layer's rows and columns, a factor that falls with the root of the curvature there."""
        columns = {name: self.sums[first].diagonal() for name, first in self._first.items()}
        totals = {first: sum(self.rows[x].sum() for x in self._first if self._first[x] == first) for first in self.sums}
        typical = [
            self.rows[name].median() / totals[first] * columns[name].median() * self._layers[name].values.detach().var()
            for name, first in self._first.items()
        ]
        of_layers = zip(self._first, _mobility(torch.stack(typical).nan_to_num()), strict=True)
        return {name: (own * _mobility(self.rows[name]), _mobility(columns[name])) for name, own in of_layers}
