"""How variants are timed: in turns, so that a noisy moment hits them all."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Name = TypeVar("Name")


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(variants: Mapping[Name, Callable[[], object]], rounds: int, warmup: int = 1) -> dict[Name, float]:
    """In seconds."""
    turns = [{name: seconds(work) for name, work in variants.items()} for _ in range(warmup + rounds)]
    return {name: statistics.median(turn[name] for turn in turns[warmup:]) for name in variants}
