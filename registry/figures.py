"""The measurements that the registry keeps with a submission. They are stored as JSON, under these keys."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict


class Latencies(TypedDict):
    """Holds the fields of `load_tests.report.Report`."""

    requests: int
    failures: int
    mean_ms: float | None
    percentiles_ms: dict[str, float]
    errors: dict[str, int]
    ttft_ms: dict[str, float]
    itl_ms: dict[str, float]
    held_rate: NotRequired[float | None]


class IncumbentLatencies(Latencies):
    id: str


class CheckFigures(Latencies):
    verdict: str
    reason: str
    incumbent: NotRequired[IncumbentLatencies]
    rate: NotRequired[float]  # unknown for samples that were handed in
    control: NotRequired[IncumbentLatencies]  # another submission's check, run to see whether it was slow too
    # A round of a sweep has none of these four.
    window: NotRequired[list[float]]  # when it started and ended
    origin: NotRequired[str]
    slo: NotRequired[dict[str, float | None]]
    samples: NotRequired[str]  # the file that holds them


class SweepFigures(TypedDict):
    max_rate: float | None
    summary: str
    rounds: list[CheckFigures]


class QualityFigures(TypedDict):
    verdict: str  # pass, fail, or "not compared"
    reason: str
    measure: NotRequired[str]
    rows: NotRequired[int]
    score: NotRequired[float]
    incumbent: NotRequired[str]
    incumbent_score: NotRequired[float]  # on the rows that both could take


class Figures(TypedDict, total=False):
    size_bytes: int
    lineage: Mapping[str, object]  # the fields of `modeling.folder.lineage.Lineage`
    footprint: Mapping[str, object]  # the fields of `modeling.backends.placement.Footprint`
    shared_base: str  # the hash of the base's files, where its replicas are shared
    fidelity: Mapping[str, object]  # the fields of its kind's `Fidelity`, and how it was quantised
    proof: Mapping[str, object]  # the fields of `modeling.kinds.proof.Proof`
    quality: dict[str, float]
    gpus: float  # each replica's share of a GPU
    shortcuts: dict[str, str]
    quality_gate: QualityFigures
    baseline_ms: dict[str, float]  # the percentiles of its fastest passed check: its speed when healthy
    stress: CheckFigures  # of the last check
    sweep: SweepFigures
