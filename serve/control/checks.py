"""Stress checks of one submission through the gateway, and the record that each leaves."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import cast

from conf.schema import Settings, SloSettings, StressSettings
from load_tests.report import Report, Sample, summarise, write_samples
from load_tests.runner import Target, run_locust
from load_tests.traffic.base import traffic_of
from registry.figures import CheckFigures, IncumbentLatencies, Latencies, SweepFigures
from registry.lease import lease
from registry.stores import Stores
from registry.submission import Status, Submission
from serve.policy.routing import incumbents
from serve.policy.verdicts import Outcome, Verdict, judge

SWEEP_ROUND_S = 5  # at least: a shorter burst fits in the queue at any rate
SWEEP_ROUNDS, SWEEP_PRECISION = 12, 1.15
MAX_RATE = 10_000


class Checks:
    def __init__(self, stores: Stores, url: str) -> None:
        self._stores, self._registry, self._url = stores, stores.registry(), url

    def run(self, submission: Submission, settings: Settings, origin: str) -> Verdict:
        rate = _rate(submission, settings)
        with lease(self._registry.engine, "stress"):  # two at once would measure each other
            samples = self._gather(submission, replace(settings.stress, rate=rate), settings.slo)
        return self.record(submission, samples, settings.slo, origin, rate=rate)

    def record(
        self,
        submission: Submission,
        samples: Sequence[Sample],
        slo: SloSettings,
        origin: str,
        rate: float | None = None,
    ) -> Verdict:
        """Judges samples, and keeps each of them. Those of another model are the incumbent's."""
        verdict, figures = _assess(submission.id, samples, slo)
        path = self._stores.home / "checks" / submission.id / f"{time.time():.0f}-{secrets.token_hex(2)}.jsonl"
        write_samples(path, samples)
        figures |= {"origin": origin, "slo": asdict(slo), "samples": str(path)}
        if rate is not None:
            figures["rate"] = rate
        self._registry.log(submission.id, "check", verdict.outcome, verdict.reason, figures=figures)
        self._registry.update(submission.id, figures={"stress": figures}, checked_at=time.time())
        return verdict

    def sweep(self, submission: Submission, settings: Settings) -> SweepFigures:
        """Doubles or halves the rate until it has one that passes and one that does not, then bisects."""
        rate = first_rate = _rate(submission, settings)
        held, broke = 0.0, float(MAX_RATE)
        rounds: list[CheckFigures] = []
        with lease(self._registry.engine, "stress"):
            while len(rounds) < SWEEP_ROUNDS and broke > SWEEP_PRECISION * held and rate >= first_rate / 4:
                load = replace(
                    settings.stress,
                    rate=rate,
                    requests=max(settings.stress.requests, int(SWEEP_ROUND_S * rate)),
                )
                verdict, figures = _assess(submission.id, self._gather(submission, load, settings.slo), settings.slo)
                rounds.append(figures | {"rate": rate})
                held, broke = (rate, broke) if verdict.outcome == Outcome.PASS else (held, rate)
                rate = min(2 * held, (held * broke) ** 0.5) if held else rate / 2
        message = f"The SLO holds up to {held:.3g} requests a second." if held else "No rate tried holds the SLO."
        sweep = SweepFigures(max_rate=held or None, summary=message, rounds=rounds)
        self._registry.log(submission.id, "stage", "sweep", message, figures=sweep)
        self._registry.update(submission.id, figures={"sweep": sweep})
        return sweep

    def _gather(self, submission: Submission, load: StressSettings, slo: SloSettings) -> list[Sample]:
        """Runs Locust. An inconclusive check doubles its samples until it has a verdict or reaches the limit."""
        older = incumbents(submission, self._registry.find([Status.DEPLOYED], submission.name))
        relative = slo.p50_ratio is not None or slo.p95_ratio is not None
        models = [submission.id]
        if relative and older:
            models.append(older[0].id)
        inputs = self._stores.artifacts().read(submission.id, "validation.jsonl")
        target = Target(self._url, str(submission.kind), models, inputs, self._registry.secret())
        samples = run_locust(target, load)
        while _assess(submission.id, samples, slo)[0].outcome == Outcome.INCONCLUSIVE:
            sent = len(samples) // len(models)
            if (more := min(sent, load.max_requests - sent)) <= 0:
                break
            samples += run_locust(target, replace(load, requests=more))
        return samples


def _rate(submission: Submission, settings: Settings) -> float:
    return settings.stress.rate or traffic_of(str(submission.kind)).rate / settings.chat.best_of


def _assess(id: str, samples: Sequence[Sample], slo: SloSettings) -> tuple[Verdict, CheckFigures]:
    report = summarise([sample for sample in samples if sample.model == id])
    others = [sample for sample in samples if sample.model != id]
    incumbent = summarise(others) if others else None
    verdict = judge(report, slo, incumbent)
    figures = CheckFigures(verdict=verdict.outcome, reason=verdict.reason, **_latencies(report))
    if incumbent:
        figures["incumbent"] = IncumbentLatencies(id=others[0].model, **_latencies(incumbent))
    return verdict, figures


def _latencies(report: Report) -> Latencies:
    return cast(Latencies, asdict(report))
