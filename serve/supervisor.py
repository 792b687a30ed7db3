"""What the service does with no one acting: reconcile, finish pipelines, check, roll out, count votes."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conf.schema import SloSettings
from load_tests.traffic import TRAFFIC
from registry.preferences import Preferences
from registry.stores import Stores
from registry.submission import Status, Submission
from serve import applications, pipeline, ratings
from serve.fleet import Fleet, Service
from serve.policy import live_breach
from serve.routing import incumbents, ramp_after, replaced_by

log = logging.getLogger("seatrial")

CLAIM_S = 5  # a command that has just submitted gets this long to take up its own pipeline


class Supervisor:
    """Each duty has a thread of its own, so that a long pipeline never holds up a rollback."""

    def __init__(self, stores: Stores, service: Service) -> None:
        self._fleet = Fleet(stores, service)
        self._registry, self._watch = self._fleet.registry, service.settings.watch
        self._rest_until = 0.0
        self._cleared: set[str] = set()
        duties = {
            self._reconcile: 2.0,
            self._finish_pipelines: 0.5,
            self._check_on_schedule: 0.5,
            self._advance_rollouts: 1.0,
            self._count_votes: 3.0,
            self._clean_up: 5.0,
        }
        for duty, pause_s in duties.items():
            threading.Thread(target=_repeat, args=(duty, pause_s), daemon=True).start()

    async def act(self, method: str, *arguments: Any) -> Submission:
        """An action of the fleet, for the gateway. It goes on if the client leaves."""
        return await asyncio.to_thread(getattr(self._fleet, method), *arguments)

    def _reconcile(self) -> None:
        for id, cause in self._fleet.hosting.reconcile():
            self._fleet.deactivate(id, f"Its replicas did not start again. {cause}")

    def _finish_pipelines(self) -> None:
        for submission in self._registry.find([Status.PENDING]):
            if submission.confined or time.time() - submission.created_at > CLAIM_S:
                with self._fleet.holding(submission.id, wait=False) as held:
                    if held:
                        pipeline.finish(self._fleet, submission.id)

    def _check_on_schedule(self) -> None:
        if (period := self._watch.period_s) is None:
            return
        now = time.time()
        due = [s for s in self._registry.find([Status.DEPLOYED]) if now - (s.checked_at or 0) >= period]
        # A suspect goes first, with no rest before it, unless its verdict is in and it was spared.
        due = [s for s in due if s.strikes and not s.flag] or (due if now >= self._rest_until else [])
        running = applications.running() if due else {}
        if ready := [s for s in due if running.get(s.application) == "RUNNING"]:
            submission = min(ready, key=lambda s: s.checked_at or 0)
            try:
                self._fleet.stress(submission.id, submission.settings, "schedule")
            finally:
                self._registry.update(submission.id, checked_at=now)  # a period runs from start to start
                self._rest_until = now + (time.time() - now) / self._watch.duty

    def _advance_rollouts(self) -> None:
        live = self._registry.find([Status.DEPLOYED])
        for submission in (s for s in live if s.ramp < 1):
            rivals = incumbents(submission, live)
            ids = [submission.id, *(rival.id for rival in rivals[:1])]
            if (samples := applications.ask_gateway("live_samples", ids, submission.changed_at)) is None:
                continue
            if breach := live_breach(samples[0], _live_slo(submission), samples[1] if rivals else []):
                self._fleet.condemn(submission.id, f"Rolled back: {breach}.")
            elif not rivals:
                self._ramp(submission, 1.0, live)
            elif (
                due := ramp_after(submission.settings.rollout, time.time() - submission.changed_at)
            ) > submission.ramp:
                self._ramp(submission, due, live)

    def _ramp(self, submission: Submission, ramp: float, live: list[Submission]) -> None:
        for old in replaced_by(submission, live) if ramp == 1 else ():
            self._fleet.deactivate(old.id, f"Replaced by {submission.id}.")
        self._registry.update(submission.id, ramp=ramp)
        self._registry.log(submission.id, "rollout", "ramp", f"Its weight is {ramp:g}.", figures={"ramp": ramp})

    def _count_votes(self) -> None:
        live = {submission.id for submission in self._registry.find([Status.DEPLOYED])}
        for tally in self._registry.tallies().values():
            if len({id for pair in tally for id in pair} & live) > 1:
                rated = ratings.fit(tally)
                for id, reason in ratings.underperformers(rated, live, self._watch.vote_alpha).items():
                    self._fleet.condemn(id, reason, {"ratings": rated.rows()})

    def _clean_up(self) -> None:
        Preferences(self._registry.engine).forget_old()
        retention = self._watch.retention_s
        for submission in self._registry.find([Status.INACTIVE]):
            if retention is not None and time.time() - submission.changed_at > retention:
                reason = f"Inactive for longer than watch.retention_s={retention:g}."
                if self._watch.dry_run:
                    self._fleet.flag(submission, f"{reason} It is kept because watch.dry_run is on.")
                    continue
                with self._fleet.holding(submission.id, wait=False) as held:
                    if held and self._registry.get(submission.id) == submission:  # not redeployed meanwhile
                        self._registry.move(submission.id, Status.TORNDOWN, reason)
        # Also what a crash left between a change of status and the removal that goes with it.
        if ended := {s.id for s in self._registry.find([Status.FAILED, Status.TORNDOWN])} - self._cleared:
            for id in ended & self._fleet.artifacts.ids():
                self._fleet.artifacts.remove(id)
            if not self._fleet.artifacts.is_local:
                applications.clear_caches(ended)
            self._cleared |= ended


def _live_slo(submission: Submission) -> SloSettings:
    """A generated reply takes as long as its caller lets it, so its whole latency has no absolute limit."""
    slo = submission.settings.slo
    return replace(slo, p50_ms=None, p95_ms=None, p99_ms=None) if TRAFFIC[str(submission.kind)].streams else slo


def _repeat(duty: Callable[[], None], pause_s: float) -> None:
    while True:
        try:
            duty()
        except Exception:  # the database or a node may be away for a while
            log.exception("A duty of the supervisor failed, and will be tried again.")
        time.sleep(pause_s)
