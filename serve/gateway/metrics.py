"""The gateway's figures, for Prometheus. `docs/alerts.yml` has rules on them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.metrics import MetricWrapperBase

from modeling.kinds.request import TokenCounts
from registry.submission import Status, Submission
from serve.gateway.monitor import Monitor
from serve.policy.health import Attempt, Fate
from serve.policy.routing import Routes

LABELS = ["submission", "name", "precision"]
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
CLIENT_LEFT = 499
SHOWN = Status.PENDING, Status.DEPLOYED, Status.INACTIVE, Status.FAILED

Series = TypeVar("Series", bound=MetricWrapperBase)
LOAD = "seatrial_in_flight", "seatrial_queue_depth"  # the gauges that add up over the gateway's replicas


class SampleName(NamedTuple):
    family: str
    name: str
    labels: tuple[tuple[str, str], ...]


Counts = dict[SampleName, float]


def _values(families: Iterable[Metric]) -> Counts:
    samples = ((family, x) for family in families for x in family.samples if not x.name.endswith("_created"))
    return {SampleName(family.name, x.name, tuple(x.labels.items())): x.value for family, x in samples}


def _labels(submission: Submission | None) -> tuple[str, str, str]:
    return (submission.id, submission.name, submission.precision) if submission else ("", "", "")


class Metrics(prometheus.registry.Collector):
    def __init__(self, routes: Callable[[], Routes], monitor: Monitor) -> None:
        self._routes, self._monitor = routes, monitor
        self._registry, self._submissions = prometheus.CollectorRegistry(), list[Submission]()
        self.elsewhere: list[Counts] = []  # what the gateway's other replicas add

        def counter(name: str, text: str, *more: str) -> prometheus.Counter:
            return prometheus.Counter(f"seatrial_{name}", text, [*LABELS, "traffic", *more], registry=self._registry)

        self._requests = counter("requests", "Requests, by the HTTP status that their client got.", "status")
        self._attempts = counter("attempts", "Requests at each submission that was asked, by their fate.", "fate")
        self._tokens = counter("tokens", "Tokens of answered requests.", "direction")
        self._cached = counter("cached_tokens", "Input tokens that the prefix cache held.")
        self._seconds = prometheus.Histogram(
            "seatrial_request_seconds",
            "Latency of answered requests.",
            [*LABELS, "traffic"],
            buckets=BUCKETS,
            registry=self._registry,
        )
        self._seen: dict[str, set[tuple[MetricWrapperBase, tuple[object, ...]]]] = defaultdict(set)

    def count_status(self, submission: Submission | None, is_check: bool, status: int) -> None:
        """Counts a request once. One that was refused before it was routed has no `submission`."""
        self._series(self._requests, submission, is_check, status).inc()

    def count_reply(
        self, submission: Submission, is_check: bool, fate: Fate, seconds: float, counts: TokenCounts
    ) -> None:
        """Counts a request whose reply began."""
        self.count_status(submission, is_check, {Fate.ANSWERED: 200, Fate.ABANDONED: CLIENT_LEFT}.get(fate, 500))
        if fate == Fate.ANSWERED:
            self._series(self._seconds, submission, is_check).observe(seconds)
            self._series(self._tokens, submission, is_check, "input").inc(counts.input)
            self._series(self._tokens, submission, is_check, "output").inc(counts.output)
            self._series(self._cached, submission, is_check).inc(counts.cached)

    def count_attempt(self, submission: Submission, attempt: Attempt) -> None:
        self._series(self._attempts, submission, attempt.is_check, attempt.fate.value).inc()

    def _series(self, metric: Series, submission: Submission | None, is_check: bool, *more: object) -> Series:
        labels = *_labels(submission), "check" if is_check else "live", *more
        self._seen[submission.id if submission else ""].add((metric, labels))
        return metric.labels(*labels)

    def render(self, submissions: Sequence[Submission] | None) -> bytes:
        """Takes all submissions but the torn-down, whose series end here. None keeps those given last."""
        if submissions is not None:
            self._submissions = list(submissions)
            for id in self._seen.keys() - {"", *(submission.id for submission in submissions)}:
                for metric, labels in self._seen.pop(id):
                    metric.remove(*labels)
        return prometheus.generate_latest(self)

    def counts(self) -> Counts:
        return _values(self._registry.collect())

    def load(self) -> Counts:
        return _values(family for family in self._gauges() if family.name in LOAD)

    def collect(self) -> Iterator[Metric]:
        families = {family.name: family for family in (*self._gauges(), *self._registry.collect())}
        if self.elsewhere:
            totals, shown = Counter[SampleName](), {"", *(submission.id for submission in self._submissions)}
            for counts in (_values(families.values()), *self.elsewhere):
                totals.update(counts)
            for family in families.values():
                family.samples = []
            for (family_name, name, labels), value in totals.items():
                if dict(labels)["submission"] in shown:
                    families[family_name].add_sample(name, dict(labels), value)
        yield from families.values()

    def _gauges(self) -> Iterator[GaugeMetricFamily]:
        routes, monitor = self._routes(), self._monitor
        gauges: dict[str, tuple[str, Callable[[Submission], float]]] = {
            "traffic_share": ("Share of its name's traffic.", routes.share),
            "live": ("1 if it has a healthy replica that answers.", lambda s: monitor.health_of(s.id).is_live),
            "in_flight": ("Requests not yet answered, checks included.", lambda s: monitor.in_flight(s.id).total()),
            "queue_depth": ("Live requests in its queue.", lambda s: monitor.in_flight(s.id)[False]),
            "queue_limit": ("The depth at which it answers 429.", lambda s: s.settings.serve.queue_limit),
            "failed_checks": ("Failed stress checks in a row.", lambda s: s.strikes),
            "flagged": ("1 if it has a flag.", lambda s: bool(s.flags)),
        }
        for name, (text, read) in gauges.items():
            family = GaugeMetricFamily(f"seatrial_{name}", text, labels=LABELS)
            for submission in routes.live:
                family.add_metric(_labels(submission), read(submission))
            yield family
        family = GaugeMetricFamily("seatrial_status", "1 for the status that it has.", labels=[*LABELS, "status"])
        for submission, status in itertools.product(self._submissions, SHOWN):
            family.add_metric([*_labels(submission), status], submission.status == status)
        yield family
