"""What a run writes about itself. The keys of the JSON files are those of these records."""

from dataclasses import asdict, dataclass, field
from typing import Any, NotRequired, TypedDict

from conf.schema import StoredSettings

MetricsRow = dict[str, float]  # a line of metrics.jsonl; each recipe names its own terms and groups


class StoredPlan(TypedDict):
    format_version: int
    settings: StoredSettings
    data: dict[str, dict[str, Any]]  # for each split, the fields of `train.data.staging.Staged`
    groups: list[str]
    resizable: NotRequired[bool]
    changed: NotRequired[StoredSettings]  # as the user gave them, where they differ from the recipe's


class Worker(TypedDict):
    """Identifies a worker's process. Outside Ray Train it has only its name."""

    worker: str
    actor_id: NotRequired[str]
    node_id: NotRequired[str]
    job_id: NotRequired[str]
    pid: NotRequired[int]
    start_time: NotRequired[str]


class WorkerStart(Worker):
    """Holds a line of workers.jsonl."""

    attempt: int
    rank: int
    resumed_from: int
    device: str


class Receipt(TypedDict):
    """Holds a line of receipts.jsonl: one worker's account of one step."""

    global_step: int
    attempt: int
    rank: int
    worker: str
    samples: int
    scheduler_step: int
    grad_norm: float
    schedule: str
    rematerialize: bool


class Hashes(TypedDict):
    before: str
    after: str


class Length(TypedDict):
    steps: int  # that were made: fewer than planned, if the run stopped early
    kept_step: int  # the one whose weights the model has


@dataclass(frozen=True)
class FinalMetrics:
    final: dict[str, float]  # on `split`, with whatever was fitted after training
    split: str  # "test", or "validation" if there is no test file
    before: dict[str, float]  # these three are on the validation rows
    validation: dict[str, float]
    validation_uncalibrated: dict[str, float]

    def to_json(self) -> dict[str, object]:
        others = asdict(self)
        return others.pop("final") | others


@dataclass(frozen=True)
class RunResult:
    metrics: FinalMetrics
    hashes: dict[str, Hashes]  # of each parameter group, and of all that is "frozen"
    head_drift: float | None
    activations: str  # as the reload check must compute them
    repeat_tolerance: float
    reload_difference: float | None = None  # None until the reload check has run
    curves: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # on the final split
    warnings: list[str] = field(default_factory=list)
    length: Length | None = None  # runs before format 3 made all their steps

    def to_json(self) -> dict[str, object]:
        stored = asdict(self) | {"metrics": self.metrics.to_json()}
        if self.reload_difference is None:
            del stored["reload_difference"]
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunResult":
        final = dict(stored["metrics"])
        others = {key: final.pop(key) for key in ("split", "before", "validation", "validation_uncalibrated")}
        return cls(FinalMetrics(final, **others), **{key: value for key, value in stored.items() if key != "metrics"})
