"""Chooses the weights that a run ends with: the last, their moving average, or those of its best epoch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import TrainSettings
from train.distributed import exchange, local

T = TypeVar("T")
PARTS = 20  # of the validation rows, whose spread gives the standard error of a difference in cost


@dataclass
class Standing:
    best_cost: float = math.inf
    best_step: int = 0
    worse_epochs: int = 0  # since the best one
    judged_step: int = 0
    best_parts: list[float] = field(default_factory=list)  # the best epoch's cost on each part


class Selection:
    def __init__(
        self, parameters: dict[str, nn.Parameter], settings: TrainSettings, rows: int, starts_well: bool
    ) -> None:
        self._parameters, self._steps, self._patience = parameters, settings.steps or 0, settings.patience
        self._window, self._epoch_steps = (settings.average or 0) * self._steps, math.ceil(rows / settings.batch_size)
        self.judges = bool(self._patience) and (starts_well or self._steps > self._epoch_steps)
        self.copies = {
            name: {key: parameter.detach().clone() for key, parameter in parameters.items()}
            for name, is_kept in (("average", self._window > 1), ("best", self.judges))
            if is_kept
        }
        self._starts_well, self.standing = starts_well, Standing()

    @property
    def is_out_of_patience(self) -> bool:
        return self.judges and self.standing.worse_epochs >= (self._patience or 0)

    @torch.no_grad()
    def add_to_average(self, step: int) -> None:
        for key, average in self.copies.get("average", {}).items():
            local(average).lerp_(local(self._parameters[key]), 1 / min(step, self._window))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the average, if there is one, in the parameters' place for the length of the block."""
        self._exchange("average")
        try:
            yield
        finally:
            self._exchange("average")

    def is_due(self, step: int) -> bool:
        is_end_of_epoch = step % self._epoch_steps == 0 or step == self._steps
        return self.judges and is_end_of_epoch and step > self.standing.judged_step

    def judge(self, step: int, predictions: Sequence[T], cost_of: Callable[[list[T]], float]) -> None:
        """Keeps the weights if they are the best so far on the validation rows, or the last and as good within noise.

        Only the last weights have had the whole schedule, so an earlier epoch does not displace them by chance. A
        recipe that starts well promises never to end worse than it began, and gets the strict comparison.
        """
        cost, parts = cost_of(list(predictions)), [cost_of(part) for part in _parts(predictions)]
        is_favoured = step == self._steps and not self._starts_well
        margin = _standard_error(parts, self.standing.best_parts) if is_favoured else 0.0
        if cost < self.standing.best_cost + margin:
            self.standing = Standing(cost, step, best_parts=parts)
            current: dict[str, Tensor] = self.copies.get("average") or dict(self._parameters)
            with torch.no_grad():
                for key, best in self.copies["best"].items():
                    local(best).copy_(local(current[key]))
        else:
            self.standing.worse_epochs += 1
        self.standing.judged_step = step

    def choose(self, step: int) -> int:
        """Leaves the chosen weights in the parameters, and returns the step that they are from."""
        has_best = self.standing.best_cost < math.inf
        self._exchange("best" if has_best else "average")
        return self.standing.best_step if has_best else step

    def _exchange(self, name: str) -> None:
        for key, copy in self.copies.get(name, {}).items():
            exchange(self._parameters[key], copy)


def _parts(predictions: Sequence[T]) -> list[list[T]]:
    """Splits at random, since files are often sorted by label, and in the same way each time."""
    order = np.random.default_rng(0).permutation(len(predictions))
    return [[predictions[place] for place in part] for part in np.array_split(order, min(PARTS, len(order)))]


def _standard_error(costs: list[float], others: list[float]) -> float:
    """Returns that of the mean difference between two epochs on the same parts, or 0 where it cannot be known."""
    if len(costs) != len(others) or len(costs) < 2:
        return 0.0
    return float(np.std(np.subtract(costs, others), ddof=1) / math.sqrt(len(costs)))
