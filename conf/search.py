"""Turns `train.lr=1e-4,1e-3` and `train.lr=1e-4..1e-2` into the settings of each trial."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from conf.errors import InputError
from conf.load import flatten, override, walk
from conf.migrations import current_key
from conf.schema import Settings

MOST_TRIALS = 1000
WIDE = 10  # a range whose ends are so many times apart is drawn from evenly in its logarithm
# Commas in any other setting are part of its text. Trials must be judged on the same rows, so no data key varies.
VARIABLE = {key for key, rules, _ in walk(Settings()) if rules.fixed_for_run and not key.startswith("data.")}
VARIABLE -= {"recipe", "chat.template"}


@dataclass(frozen=True)
class Search:
    common: list[str]  # the arguments that every trial has
    grids: dict[str, list[str]]
    ranges: dict[str, tuple[str, str]]

    @classmethod
    def of(cls, arguments: Sequence[str]) -> "Search":
        search = cls([], {}, {})
        for argument in arguments:
            key, _, value = argument.partition("=")
            if (key := current_key(key.strip())) not in VARIABLE:
                search.common.append(argument)
            elif "," in value:
                values = (part.strip() for part in value.strip("[]").split(","))
                search.grids[key] = list(dict.fromkeys(filter(None, values)))
            elif ".." in value and "/" not in value:
                search.ranges[key] = value.partition("..")[::2]
            else:
                search.common.append(argument)
        return search

    def trials(self, settings: Settings) -> list[list[str]]:
        """Returns the overrides of each. The same arguments give the same trials."""
        count = math.prod(map(len, self.grids.values())) * (settings.tune.samples if self.ranges else 1)
        if not (self.grids or self.ranges) or not count:
            raise InputError("Name values to try for a training setting: train.lr=1e-4,1e-3 or train.lr=1e-4..1e-2.")
        if count > MOST_TRIALS:
            raise InputError(f"That makes {count:,} trials, and the limit is {MOST_TRIALS:,}: try fewer values.")
        draws = {key: _sampler(settings, key, *ends) for key, ends in self.ranges.items()}
        chance, found = random.Random(settings.train.seed), []
        for values in itertools.product(*self.grids.values()):
            for _ in range(settings.tune.samples if draws else 1):
                chosen = dict(zip(self.grids, values, strict=True)) | {key: draw(chance) for key, draw in draws.items()}
                found.append([f"{key}={value}" for key, value in chosen.items()])
        return found


def _sampler(settings: Settings, key: str, *ends: str) -> Callable[[random.Random], str]:
    low, high = (flatten(override(settings, [f"{key}={end}"]))[key] for end in ends)
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high) or isinstance(low, bool):
        raise InputError(f"{key}={'..'.join(ends)} is not valid: a range is LOW..HIGH, of two rising numbers.")

    def draw(chance: random.Random) -> str:
        share = chance.random()
        value = low * (high / low) ** share if 0 < WIDE * low <= high else low + share * (high - low)
        return str(round(value) if isinstance(low, int) else min(high, max(low, float(f"{value:.3g}"))))

    return draw
