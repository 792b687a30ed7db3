"""Raw samples, and the latency report made from them. Locust's own percentiles are rounded; these are not."""

import itertools
import json
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

PERCENTILES = (5, *range(10, 100, 10), 95, 99)
PAUSE_INTERVALS = 4  # a gap of more than so many mean intervals between two requests is a pause


@dataclass(frozen=True, slots=True)
class Sample:
    model: str  # the submission that answered, or else what was asked for
    time: float  # when it was due, in seconds since the epoch
    latency_ms: float  # from then until the whole reply was there
    error: str | None = None
    ttft_ms: float | None = None  # of a streamed reply: until its first token
    itl_ms: float | None = None  # and the mean time between its tokens


@dataclass(frozen=True)
class Report:
    requests: int
    failures: int
    mean_ms: float | None  # latencies are those of the requests that succeeded
    percentiles_ms: dict[str, float]  # p5, p10 ... p99
    errors: dict[str, int]  # the commonest
    ttft_ms: dict[str, float] = field(default_factory=dict)  # percentiles, if replies were streamed
    itl_ms: dict[str, float] = field(default_factory=dict)
    held_rate: float | None = None  # good replies a second; unknown where the samples have no times of their own

    def __str__(self) -> str:
        figures = [f"{key} {self.percentiles_ms[key]:.0f} ms" for key in ("p50", "p95", "p99") if self.percentiles_ms]
        for name, found in (("to the first token", self.ttft_ms), ("between tokens", self.itl_ms)):
            if found:
                figures.append(f"p95 {found['p95']:.0f} ms {name}")
        if self.held_rate is not None:
            figures.append(f"{self.held_rate:.3g} replies a second")
        return ", ".join([*figures, f"{self.failures} of {self.requests} requests failed"])


def summarise(samples: Sequence[Sample]) -> Report:
    good = [sample for sample in samples if sample.error is None]
    errors = Counter(sample.error for sample in samples if sample.error is not None)
    return Report(
        requests=len(samples),
        failures=errors.total(),
        mean_ms=statistics.fmean(sample.latency_ms for sample in good) if good else None,
        percentiles_ms=_percentiles([sample.latency_ms for sample in good]),
        errors=dict(errors.most_common(5)),
        ttft_ms=_percentiles([sample.ttft_ms for sample in good if sample.ttft_ms is not None]),
        itl_ms=_percentiles([sample.itl_ms for sample in good if sample.itl_ms is not None]),
        held_rate=_held_rate(samples),
    )


def _held_rate(samples: Sequence[Sample]) -> float | None:
    """Returns good replies a second. It is below the rate of sending where replies fail or fall behind.

    A check that gathered more samples paused in between, and such a pause does not count.
    """
    ordered = sorted(samples, key=lambda sample: sample.time)
    gaps = [later.time - earlier.time for earlier, later in itertools.pairwise(ordered)]
    if not any(gaps):
        return None
    pause_s = PAUSE_INTERVALS * statistics.fmean(gaps)
    sending_s = len(ordered) * statistics.fmean(gap for gap in gaps if gap <= pause_s)
    last_reply = max(sample.time + sample.latency_ms / 1000 for sample in ordered)
    lag_s = max(0, last_reply - ordered[-1].time - ordered[0].latency_ms / 1000)
    return sum(sample.error is None for sample in ordered) / (sending_s + lag_s or sum(gaps))


def _percentiles(values: list[float]) -> dict[str, float]:
    # The inclusive method interpolates linearly between ranks. It needs two values.
    cuts = statistics.quantiles(values, n=100, method="inclusive") if values[1:] else values * 99
    return {f"p{q}": cuts[q - 1] for q in PERCENTILES if cuts}


def write_samples(path: Path, samples: Iterable[Sample]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(asdict(sample)) + "\n" for sample in samples))


def read_samples(path: Path) -> list[Sample]:
    return [Sample(**json.loads(line)) for line in path.read_bytes().splitlines()]
