"""Chooses the weights that a run ends with: the last, their moving average, or those of its best epoch."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from conf.schema import TrainSettings
from train.distributed import exchange, local


@dataclass
class Standing:
    best_cost: float = math.inf
    best_step: int = 0
    worse_epochs: int = 0  # since the best one
    judged_step: int = 0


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
        self.standing = Standing()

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

    def judge(self, step: int, cost: float) -> None:
        if cost < self.standing.best_cost:
            self.standing = Standing(cost, step)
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
