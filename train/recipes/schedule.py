"""The learning rate of a parameter group."""

import math
from dataclasses import dataclass

from conf.schema import TrainSettings


@dataclass(frozen=True)
class Schedule:
    """Gives zero for `delay` steps, a line up to `peak` over `warmup` steps, then a cosine to zero at `steps`."""

    peak: float
    steps: int
    warmup: int = 0
    delay: int = 0

    @classmethod
    def of_body(cls, settings: TrainSettings) -> "Schedule":
        return cls._in_shares(settings.lr or 0, settings.steps or 0, settings.warmup, settings.delay)

    @classmethod
    def of_head(cls, settings: TrainSettings) -> "Schedule":
        warmup = settings.warmup if settings.head_warmup is None else settings.head_warmup
        return cls._in_shares(settings.head_lr, settings.steps or 0, warmup, settings.head_delay)

    @classmethod
    def _in_shares(cls, peak: float, steps: int, warmup: float, delay: float) -> "Schedule":
        return cls(peak, steps, round(warmup * steps), round(delay * steps))

    def __call__(self, step: int) -> float:
        """Returns the rate after `step` updates."""
        top = self.delay + self.warmup
        if step < self.delay:
            return 0.0
        if step < top:
            return self.peak * (step - self.delay + 1) / self.warmup
        return self.peak * (1 + math.cos(math.pi * min(1, (step - top) / max(1, self.steps - top)))) / 2
