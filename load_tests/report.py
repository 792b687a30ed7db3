"""Raw samples, and the latency report made from them. Locust's own percentiles are rounded; these are not."""

import json
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

PERCENTILES = (5, *range(10, 100, 10), 95, 99)


@dataclass(frozen=True, slots=True)
class Sample:
    model: str  # the submission that answered, or else what was asked for
    time: float  # when it was due, in seconds since the epoch
    latency_ms: float  # from then until the whole reply was there
    error: str | None = None


@dataclass(frozen=True)
class Report:
    requests: int
    failures: int
    mean_ms: float | None  # latencies are those of the requests that succeeded
    percentiles_ms: dict[str, float]  # p5, p10 ... p99
    errors: dict[str, int]  # the commonest

    def __str__(self) -> str:
        figures = [f"{key} {self.percentiles_ms[key]:.0f} ms" for key in ("p50", "p95", "p99") if self.percentiles_ms]
        return ", ".join([*figures, f"{self.failures} of {self.requests} requests failed"])


def summarise(samples: Sequence[Sample]) -> Report:
    latencies = [sample.latency_ms for sample in samples if sample.error is None]
    errors = Counter(sample.error for sample in samples if sample.error is not None)
    # The inclusive method interpolates linearly between ranks. It needs two values.
    cuts = statistics.quantiles(latencies, n=100, method="inclusive") if latencies[1:] else latencies * 99
    return Report(
        requests=len(samples),
        failures=errors.total(),
        mean_ms=statistics.fmean(latencies) if latencies else None,
        percentiles_ms={f"p{q}": cuts[q - 1] for q in PERCENTILES if cuts},
        errors=dict(errors.most_common(5)),
    )


def write_samples(path: Path, samples: Iterable[Sample]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(asdict(sample)) + "\n" for sample in samples))


def read_samples(path: Path) -> list[Sample]:
    return [Sample(**json.loads(line)) for line in path.read_bytes().splitlines()]
