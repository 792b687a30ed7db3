"""Many LoRA adapters on one decoder, so that a single pass can give each of its rows another."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from conf.errors import InputError
from modeling.tree.batch import Batch
from modeling.tree.packing import ADAPTER_STRIDE
from quant.layers import linears

FEW_ROWS = 64  # up to here, reading an adapter costs more than multiplying rows by it that do not need it

Factors = tuple[Tensor, Tensor]  # [rank, inputs] and [rank, outputs], the second with the adapter's scale


@dataclass(frozen=True)
class Part:
    """Stands for two matmuls in each layer: of these rows, with these ranks of the stacked factors."""

    rows: slice
    ranks: slice
    foreign: Tensor | None = None  # [rows, ranks], true where a rank belongs to another row's adapter


class StackedAdapters:
    """Keeps each layer's factors for all adapters in two matrices. An adapter has the same ranks in every layer."""

    def __init__(self, decoder: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._numbers = itertools.count()  # none is used twice, since a cache may still hold tokens of an old one
        self._owners = np.empty(0, np.int64)  # the adapter of each rank, ascending
        self._factors: dict[str, Factors] = {}
        self._parts: list[Part] = []  # of the pass that is running
        for name, layer in linears(decoder).items():
            layer.forward = self._adapting(name, layer.forward)

    def add(self, adapter: dict[str, Factors]) -> int:
        """Returns the adapter's number. One without factors is the base itself."""
        if not all(factor.isfinite().all() for factors in adapter.values() for factor in factors):
            raise InputError("The adapter has weights that are not finite, which would spoil the others on its base.")
        number, rank = next(self._numbers), max((len(down) for down, _ in adapter.values()), default=0)

        def stacked(name: str, side: int) -> Tensor:
            old, new = self._factors.get(name), adapter.get(name)
            width = (old or adapter[name])[side].shape[1]
            both = torch.zeros(len(self._owners) + rank, width, dtype=self._dtype, device=self._device)
            if old:
                both[: len(self._owners)] = old[side]
            if new:
                both[len(self._owners) :][: len(new[side])] = new[side]
            return both

        self._factors = {name: (stacked(name, 0), stacked(name, 1)) for name in self._factors.keys() | adapter}
        self._owners = np.concatenate([self._owners, np.full(rank, number)])
        return number

    def remove(self, number: int) -> None:
        kept = np.flatnonzero(self._owners != number)
        self._factors = {name: (down[kept], up[kept]) for name, (down, up) in self._factors.items()}
        self._owners = self._owners[kept]

    def select(self, batch: Batch) -> Batch:
        """Notes each row's adapter for the next pass, and returns the batch with plain token ids."""
        adapters, tokens = np.divmod(batch.tokens, ADAPTER_STRIDE)
        starts = np.flatnonzero(np.diff(adapters, prepend=-1)).tolist()
        runs = [
            Part(slice(start, end), slice(*self._owners.searchsorted([adapters[start], adapters[start] + 1]).tolist()))
            for start, end in itertools.pairwise([*starts, len(adapters)])
        ]
        self._parts = runs = [run for run in runs if run.ranks.stop > run.ranks.start]
        if runs[1:] and len(batch) <= FEW_ROWS:
            ranks = slice(min(run.ranks.start for run in runs), max(run.ranks.stop for run in runs))
            foreign = adapters[:, None] != self._owners[ranks]
            if foreign.all(0).mean() <= 0.75:  # or most of what it reads would be for adapters that are idle
                self._parts = [Part(slice(None), ranks, torch.from_numpy(foreign).to(self._device))]
        return replace(batch, tokens=tokens)

    def _adapting(self, name: str, base: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            if not (self._parts and name in self._factors):
                return base(x)
            down, up = self._factors[name]
            out = base(rows := x.flatten(0, -2))
            for part in self._parts:
                low = nn.functional.linear(rows[part.rows], down[part.ranks])
                if part.foreign is not None:
                    low.masked_fill_(part.foreign, 0)
                out[part.rows].addmm_(low, up[part.ranks])
            return out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])

        return forward
