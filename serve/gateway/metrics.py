"""The gateway's figures, for Prometheus."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily

from registry.submission import Submission
from serve.policy.routing import Routes

LABELS = ["submission", "name", "precision"]
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def _labels(submission: Submission) -> tuple[str, str, str]:
    return submission.id, submission.name, submission.precision


class Metrics(prometheus.registry.Collector):
    def __init__(self, routes: Callable[[], Routes], in_flight: Mapping[str, int]) -> None:
        self._routes, self._in_flight = routes, in_flight
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        self._requests = prometheus.Counter(
            "seatrial_requests", "Requests by HTTP status.", [*LABELS, "status"], registry=self._registry
        )
        self._seconds = prometheus.Histogram(
            "seatrial_request_seconds",
            "Latency of answered requests.",
            LABELS,
            buckets=BUCKETS,
            registry=self._registry,
        )
        self._seen: dict[tuple[str, str, str], set[int]] = defaultdict(set)

    def count(self, submission: Submission, status: int, seconds: float = 0) -> None:
        labels = _labels(submission)
        self._seen[labels].add(status)
        self._requests.labels(*labels, status).inc()
        if status == 200:
            self._seconds.labels(*labels).observe(seconds)

    def forget_all_but(self, ids: Collection[str]) -> None:
        """Drops the series of all other submissions, so that their number does not grow as submissions come and go."""
        for labels in [labels for labels in self._seen if labels[0] not in ids]:
            self._seconds.remove(*labels)
            for status in self._seen.pop(labels):
                self._requests.remove(*labels, status)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        routes = self._routes()
        gauges: dict[str, tuple[str, Callable[[Submission], float]]] = {
            "traffic_share": ("Share of its name's traffic.", routes.share),
            "in_flight": ("Requests not yet answered.", lambda s: self._in_flight[s.id]),
            "failed_checks": ("Failed stress checks in a row.", lambda s: s.strikes),
            "flagged": ("1 if only a rule keeps it deployed.", lambda s: bool(s.flag)),
        }
        for name, (text, read) in gauges.items():
            family = GaugeMetricFamily(f"seatrial_{name}", text, labels=LABELS)
            for submission in routes.live:
                family.add_metric(_labels(submission), read(submission))
            yield family

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)
