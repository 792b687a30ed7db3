"""The learning rate of a parameter group."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Zero for `delay` steps, a line up to `peak` over `warmup` steps, then a cosine to zero at `steps`."""

    peak: float
    steps: int
    warmup: int = 0
    delay: int = 0

    def __call__(self, step: int) -> float:
        """`step` counts the updates made so far."""
        top = self.delay + self.warmup
        if step < self.delay:
            return 0.0
        if step < top:
            return self.peak * (step - self.delay + 1) / self.warmup
        return self.peak * (1 + math.cos(math.pi * min(1, (step - top) / max(1, self.steps - top)))) / 2
