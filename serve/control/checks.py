"""Stress checks of one submission through the gateway, and the record that each leaves."""

import contextlib
import json
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from conf.body import Body
from conf.errors import CheckError, OutageError
from conf.schema import Settings, SloSettings
from load_tests.inputs import read_inputs, resized
from load_tests.report import Report, Sample, summarise, write_samples
from load_tests.runner import Target, run_locust
from load_tests.traffic.base import traffic_of
from registry.figures import CheckFigures, Figures, IncumbentLatencies, Latencies, SweepFigures
from registry.lease import held_names, lease
from registry.stores import Stores
from registry.submission import Status, Submission
from serve.control import evidence
from serve.policy import blame
from serve.policy.routing import incumbents
from serve.policy.verdicts import Outcome, Verdict, judge

SWEEP_ROUND_S = 5  # at least: a shorter burst fits in the queue at any rate
SWEEP_ROUNDS, SWEEP_PRECISION = 12, 1.15
MAX_RATE = 10_000
BY_HAND, HANDED_IN = "by hand", "handed in"  # two origins of a check, whose load need not be the submission's own
RUNNING = "checking/"  # begins the name of a lease


def stress_inputs_key(id: str) -> str:
    """Returns the key of the registry entry that keeps the requests of the submission's `stress.inputs`."""
    return f"stress-inputs/{id}"


@dataclass(frozen=True)
class Check:
    submission: Submission
    slo: SloSettings
    samples: Sequence[Sample]  # those of another model are the incumbent's
    started: float
    ended: float
    rate: float | None = None
    excuse: str | None = None  # why a failure is not held against the submission
    control: "Check | None" = None

    @cached_property
    def report(self) -> Report:
        return summarise([sample for sample in self.samples if sample.model == self.submission.id])

    @cached_property
    def incumbent_report(self) -> Report | None:
        others = [sample for sample in self.samples if sample.model != self.submission.id]
        return summarise(others) if others else None

    @cached_property
    def verdict(self) -> Verdict:
        verdict = judge(self.report, self.slo, self.incumbent_report)
        return Verdict(Outcome.INCONCLUSIVE, f"{self.excuse}: {verdict.reason}") if self.excuse else verdict

    @property
    def is_broken(self) -> bool:
        return blame.is_broken([sample for sample in self.samples if sample.model == self.submission.id], self.slo)

    @property
    def was_refused(self) -> bool:
        return any(sample.error == "HTTP 429" for sample in self.samples)

    def figures(self) -> CheckFigures:
        figures = CheckFigures(verdict=self.verdict.outcome, reason=self.verdict.reason, **_latencies(self.report))
        if self.rate is not None:
            figures["rate"] = self.rate
        if self.incumbent_report:
            id = next(sample.model for sample in self.samples if sample.model != self.submission.id)
            figures["incumbent"] = IncumbentLatencies(id=id, **_latencies(self.incumbent_report))
        if self.control:
            figures["control"] = IncumbentLatencies(id=self.control.submission.id, **_latencies(self.control.report))
        return figures


class Checks:
    def __init__(self, stores: Stores, url: str) -> None:
        self._stores, self._registry, self._url = stores, stores.registry(), url

    def alone(self) -> AbstractContextManager[bool]:
        """Returns the lock for putting load on the fleet. Two checks at once would measure each other."""
        return lease(self._registry.engine, "stress")

    def run(self, submission: Submission, settings: Settings, origin: str) -> Check:
        """Runs a check and records it. A deployed submission's failure is looked into before it counts."""
        with self._shown_as_running(submission), self.alone():
            if submission.status == Status.DEPLOYED:
                check = self._run_in_service(submission, settings, origin)
            else:
                check = self._gather(submission, settings, origin)
        self.record(check, origin)
        return check

    def run_on_schedule(self, submission: Submission) -> Check | None:
        """Does as `run` does, unless the submission was checked or changed its status while this waited its turn."""
        with self.alone():
            current = self._registry.get(submission.id)
            if (current.changed_at, current.checked_at) != (submission.changed_at, submission.checked_at):
                return None
            with self._shown_as_running(current):
                check = self._run_in_service(current, current.settings, "schedule")
        self.record(check, "schedule")
        return check

    def _shown_as_running(self, submission: Submission) -> AbstractContextManager[bool]:
        return lease(self._registry.engine, RUNNING + submission.id, wait=False)

    def running(self) -> set[str]:
        """Returns the ids of the submissions that are being checked, or wait for their turn, in any process."""
        return held_names(self._registry.engine, RUNNING)

    def record(self, check: Check, origin: str) -> None:
        """Stores the verdict, and keeps each sample."""
        id, verdict = check.submission.id, check.verdict
        path = self._stores.home / "checks" / id / f"{time.time():.0f}-{secrets.token_hex(2)}.jsonl"
        write_samples(path, check.samples)
        stress = check.figures()
        stress |= {
            "origin": origin,
            "slo": asdict(check.slo),
            "samples": str(path),
            "window": [check.started, time.time()],
        }
        figures, found = Figures(stress=stress), check.report.percentiles_ms
        baseline = blame.baseline_ms(check.submission) if check.submission.status == Status.DEPLOYED else {}
        is_own_load = verdict.outcome == Outcome.PASS and origin not in (BY_HAND, HANDED_IN)
        if is_own_load and found and found["p50"] < baseline.get("p50", float("inf")):
            baseline = found
        if baseline:
            figures["baseline_ms"] = baseline
        self._registry.log(id, "check", verdict.outcome, verdict.reason, figures=stress)
        self._registry.update(id, figures=figures, checked_at=time.time())

    def sweep(self, submission: Submission, settings: Settings) -> SweepFigures:
        """Doubles or halves the rate until it has one that passes and one that does not, then bisects."""
        rate = first_rate = _rate(submission, settings)
        held, broke = 0.0, float(MAX_RATE)
        rounds: list[CheckFigures] = []
        with self._shown_as_running(submission), self.alone():
            while len(rounds) < SWEEP_ROUNDS and broke > SWEEP_PRECISION * held and rate >= first_rate / 4:
                load = {
                    "stress.rate": rate,
                    "stress.requests": max(settings.stress.requests, int(SWEEP_ROUND_S * rate)),
                }
                check = self._gather(submission, settings.with_values(load), BY_HAND)
                rounds.append(check.figures())
                held, broke = (rate, broke) if check.verdict.outcome == Outcome.PASS else (held, rate)
                rate = min(2 * held, (held * broke) ** 0.5) if held else rate / 2
        message = f"The SLO holds up to {held:.3g} requests a second." if held else "No rate tried holds the SLO."
        sweep = SweepFigures(max_rate=held or None, summary=message, rounds=rounds)
        self._registry.log(submission.id, "stage", "sweep", message, figures=sweep)
        self._registry.update(submission.id, figures={"sweep": sweep})
        return sweep

    def _run_in_service(self, submission: Submission, settings: Settings, origin: str) -> Check:
        """Tries to clear a submission that fails: first of its live traffic, and then of what slows others too."""
        others = [other for other in self._registry.find([Status.DEPLOYED]) if other.id != submission.id]
        siblings = [other for other in others if other.name == submission.name]
        with evidence.diverted(submission) if submission.strikes else contextlib.nullcontext():
            check = self._gather(submission, settings, origin)
        if check.verdict.outcome != Outcome.FAIL:
            return check
        if check.is_broken:
            return self._beside_a_control(check, others)
        if _rate(submission, settings) > _rate(submission, submission.settings) and check.was_refused:
            return replace(check, excuse="this check overloaded it, at a higher rate than its own stress.rate")
        attempts = evidence.attempts(submission, check.started)
        if not submission.strikes and not all(attempt.is_check for attempt in attempts) and evidence.live(siblings):
            with evidence.diverted(submission):
                unloaded = self._gather(submission, settings, origin)
            if unloaded.verdict.outcome != Outcome.FAIL:
                return replace(check, excuse="it was overloaded, and did not fail again without its live traffic")
            check, attempts = unloaded, evidence.attempts(submission, unloaded.started)
        if blame.is_crowded(submission, attempts, check.ended - check.started):
            return replace(check, excuse="it is overloaded by live traffic")
        return self._beside_a_control(check, others)

    def _beside_a_control(self, check: Check, others: Sequence[Submission]) -> Check:
        """Checks another submission, at best an untroubled sibling. A busy node slows that one as well."""
        name = check.submission.name
        candidates = sorted(evidence.live(others), key=lambda s: (s.name != name, s.strikes, len(s.flags)))
        if not candidates:
            return check
        try:
            control = self._gather(other := candidates[0], other.settings, "control")
        except OutageError:
            raise
        except CheckError:  # its artifacts are damaged, which says nothing of the node
            return check
        without_it = replace(check, samples=blame.sped_up(check.samples, blame.slowdown(other, control.report)))
        fails_too = control.is_broken if check.is_broken else control.verdict.outcome == Outcome.FAIL
        is_shared = (fails_too and other.name == name) or without_it.verdict.outcome != Outcome.FAIL
        excuse = f"{other.id} is in the same trouble, so the cause is one that they share" if is_shared else None
        return replace(check, control=control, excuse=excuse)

    def _gather(self, submission: Submission, settings: Settings, origin: str) -> Check:
        """Runs Locust. An inconclusive check doubles its samples until it has a verdict or reaches the limit."""
        load, slo = replace(settings.stress, rate=_rate(submission, settings)), settings.slo
        models = [submission.id]
        if slo.p50_ratio is not None or slo.p95_ratio is not None:
            older = incumbents(submission, self._registry.find([Status.DEPLOYED], submission.name))
            models += [incumbent.id for incumbent in evidence.live(older)[:1]]
        inputs = "".join(json.dumps(body) + "\n" for body in self._requests(submission, settings, origin)).encode()
        target, started = Target(self._url, str(submission.kind), models, inputs, self._registry.secret()), time.time()
        samples = run_locust(target, load)
        while (
            check := Check(submission, slo, samples, started, time.time(), load.rate)
        ).verdict.outcome == Outcome.INCONCLUSIVE:
            sent = len(samples) // len(models)
            if (more := min(sent, load.max_requests - sent)) <= 0:
                break
            samples = samples + run_locust(target, replace(load, requests=more))
        return check

    def _requests(self, submission: Submission, settings: Settings, origin: str) -> list[Body]:
        kind, artifacts, name = str(submission.kind), self._stores.artifacts(), settings.stress.inputs
        if not name:
            bodies = [json.loads(line) for line in artifacts.read(submission.id, "validation.jsonl").splitlines()]
        elif origin == BY_HAND and (name != submission.settings.stress.inputs or Path(name).is_file()):
            bodies = read_inputs(name, kind)
        else:
            bodies = self._registry.entry(stress_inputs_key(submission.id))
        return resized(bodies, kind, settings.stress, lambda: artifacts.read(submission.id, "tokenizer.json"))


def _rate(submission: Submission, settings: Settings) -> float:
    return settings.stress.rate or traffic_of(str(submission.kind)).rate / settings.chat.best_of


def _latencies(report: Report) -> Latencies:
    return cast(Latencies, asdict(report))
