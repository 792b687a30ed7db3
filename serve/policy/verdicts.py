"""The decisions about latency and errors, as pure functions of the figures."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from scipy.special import bdtrc

from conf.schema import SloSettings, WatchSettings
from load_tests.report import Report, Sample, summarise
from serve.policy.health import FAILURES

MIN_SAMPLES = 20
TAIL_SAMPLES = 3  # a percentile says something once so many samples lie beyond it
ERROR_DOUBT = 0.05
LIVE_DOUBT = 1e-4  # live traffic is judged every second or so, and each look is a chance to err


class Outcome(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str


@dataclass(frozen=True)
class Limit:
    percentile: int
    ms: float
    origin: str
    measure: str = "latency_ms"  # a field of a sample

    def measured(self, report: Report) -> float:
        """Returns the figure that this limit is on.

        A reply that is not streamed has its first token when it has its last.
        """
        first, between = report.ttft_ms or report.percentiles_ms, report.itl_ms
        found = {"latency_ms": report.percentiles_ms, "ttft_ms": first, "itl_ms": between}[self.measure]
        return found.get(f"p{self.percentile}", 0.0)


def samples_needed(percentile: int) -> int:
    return max(MIN_SAMPLES, math.ceil(100 * TAIL_SAMPLES / (100 - percentile)))


def limits(slo: SloSettings, incumbent: Report | None) -> list[Limit]:
    """Returns the limits that apply.

    A relative limit only applies beside an incumbent that has answered often enough.
    """
    absolute = {50: slo.p50_ms, 95: slo.p95_ms, 99: slo.p99_ms}
    found = [Limit(q, ms, f"slo.p{q}_ms={ms:g}") for q, ms in absolute.items() if ms is not None]
    for measure, q in itertools.product(("ttft", "itl"), (50, 95)):
        if (ms := getattr(slo, key := f"{measure}_p{q}_ms")) is not None:
            found.append(Limit(q, ms, f"slo.{key}={ms:g}", f"{measure}_ms"))
    for q, ratio in {50: slo.p50_ratio, 95: slo.p95_ratio}.items():
        if ratio is not None and incumbent and incumbent.requests - incumbent.failures >= samples_needed(q):
            ms = incumbent.percentiles_ms[f"p{q}"]
            found.append(Limit(q, ratio * ms, f"slo.p{q}_ratio={ratio:g} times the incumbent's {ms:.1f} ms"))
    return found


def judge(report: Report, slo: SloSettings, incumbent: Report | None = None) -> Verdict:
    breaches: list[str] = []
    doubts, answered = [], report.requests - report.failures
    if report.requests < MIN_SAMPLES:
        doubts.append(f"{report.requests} requests are too few")
    elif report.failures > slo.error_rate * report.requests:
        certain = _chance(report.failures, report.requests, slo.error_rate) < ERROR_DOUBT
        cause = f", mostly with {next(iter(report.errors))}" if report.errors else ""
        if certain:
            breaches.append(f"failures are above slo.error_rate={slo.error_rate:g}{cause}")
        else:
            doubts.append(f"failures may be above slo.error_rate={slo.error_rate:g}{cause}")
    for limit in limits(slo, incumbent):
        if answered < (needed := samples_needed(limit.percentile)):
            doubts.append(f"p{limit.percentile} needs {needed} replies")
        elif (measured := limit.measured(report)) > limit.ms:
            breaches.append(f"p{limit.percentile} of {measured:.1f} ms is above {limit.origin}")
    if incumbent and not breaches:
        relative = [q for q, ratio in {50: slo.p50_ratio, 95: slo.p95_ratio}.items() if ratio is not None]
        doubts += [f"p{q} needs {samples_needed(q)} requests" for q in relative if report.requests < samples_needed(q)]
    if breaches:
        return Verdict(Outcome.FAIL, f"{'; '.join(breaches)} ({report})")
    if doubts:
        return Verdict(Outcome.INCONCLUSIVE, f"{'; '.join(doubts)} ({report})")
    return Verdict(Outcome.PASS, f"within the SLO ({report})")


def live_failures(report: Report, slo: SloSettings, incumbent: Report) -> str | None:
    """Returns why live requests fail too often beyond doubt, if they do.

    A request that fails goes on to the incumbent, so one that would break any model shows in its rate too.
    """
    rate = max(slo.error_rate, incumbent.failures / max(1, incumbent.requests))
    if report.failures >= FAILURES and _chance(report.failures, report.requests, rate) < LIVE_DOUBT:
        return f"live failures are above slo.error_rate={slo.error_rate:g} ({report})"
    return None


def live_slowness(samples: Sequence[Sample], slo: SloSettings, incumbent: Report) -> str | None:
    """Returns why live traffic is too slow beyond doubt, if it is."""
    if len(samples) < MIN_SAMPLES:
        return None
    for limit in limits(slo, incumbent):
        times = [ms for s in samples if s.error is None and (ms := getattr(s, limit.measure)) is not None]
        slow = sum(ms > limit.ms for ms in times)
        if slow and _chance(slow, len(times), 1 - limit.percentile / 100) < LIVE_DOUBT:
            return f"the live p{limit.percentile} is above {limit.origin} ({summarise(samples)})"
    return None


def strikes_after(strikes: int, outcome: Outcome) -> int:
    """Returns the failed checks in a row. An inconclusive check neither counts against a submission nor clears it."""
    return {Outcome.PASS: 0, Outcome.FAIL: strikes + 1, Outcome.INCONCLUSIVE: strikes}[outcome]


def spared_by(watch: WatchSettings, is_last: bool) -> str | None:
    """Returns the rule that turns a deactivation into a flag, if any."""
    if watch.dry_run:
        return "watch.dry_run is on"
    return "it is the last live submission of its name" if is_last and watch.keep_last else None


def _chance(count: int, requests: int, rate: float) -> float:
    """Returns the chance of `count` or more among `requests`, if the true rate were `rate`."""
    return float(bdtrc(count - 1, requests, rate))
