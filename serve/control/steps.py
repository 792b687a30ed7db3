"""The supervisor's duties, one step at a time: each reads the facts, asks `serve.policy`, and acts."""

from collections.abc import Callable, Iterable, Sequence
from typing import assert_never

from registry.artifacts import STORAGE_AWAY
from registry.preferences import Preferences
from registry.submission import Status, Submission
from serve.control import actions, applications, evidence, pipeline
from serve.control.checks import stress_inputs_key
from serve.control.fleet import Fleet
from serve.control.webhook import Webhook
from serve.policy import decisions, duties, recovery, rollouts
from serve.policy.decisions import Decision
from serve.policy.routing import incumbents

Step = Callable[[float], Iterable[Decision]]  # takes the time; each decision is applied before the next is asked for


class Steps:
    def __init__(self, fleet: Fleet, clock: Callable[[], float]) -> None:
        self._fleet, self._clock = fleet, clock
        self._registry, self._watch = fleet.registry, fleet.service.settings.watch
        self._webhook = Webhook(self._registry, self._watch.webhook)
        self._rest_until = 0.0
        self._outages: dict[str, recovery.Outage] = {}
        self._past_outages: dict[str, list[recovery.Outage]] = {}
        self._cleared: set[str] = set()

    def pauses_s(self) -> dict[Step, float]:
        """Returns each step, with the pause between two of its runs."""
        return {
            self.reconcile: 2.0,
            self.finish_pipelines: 0.5,
            self.watch_health: 1.0,
            self.check_on_schedule: 0.5,
            self.advance_rollouts: 1.0,
            self.count_votes: 3.0,
            self.announce: 0.5,
            self.clean_up: 5.0,
        }

    def run(self, step: Step) -> None:
        for decision in step(now := self._clock()):
            self._apply(decision, now)

    def reconcile(self, now: float) -> Iterable[Decision]:
        self._fleet.hosting.reconcile(now)
        return []

    def finish_pipelines(self, now: float) -> Iterable[Decision]:
        return duties.unclaimed_pipelines(self._registry.find([Status.PENDING]), now)

    def watch_health(self, now: float) -> Iterable[Decision]:
        deployed, health = self._registry.find([Status.DEPLOYED]), evidence.health()
        watched = [submission for submission in deployed if submission.id in health]
        down = [submission for submission in watched if health[submission.id].is_down]
        self._remember_ended_outages(deployed, down)
        for submission in (s for s in watched if s not in down):
            was_full = now - health[submission.id].refused_at < recovery.OVERLOAD_S
            attempts = evidence.attempts(submission, now - recovery.OVERLOAD_S) if was_full else []
            yield from recovery.flags_while_up(submission, health[submission.id], attempts, now)
        if not down:
            return
        failures, is_storage_away = applications.start_failures(), not self._fleet.artifacts.is_reachable()
        for submission in down:
            siblings = [health[s.id] for s in watched if s.name == submission.name and s != submission]
            failure = failures.get(submission.application)
            all_down = bool(siblings) and all(sibling.missed_probes for sibling in siblings)
            is_shared = is_storage_away or STORAGE_AWAY in (failure or "") or all_down
            situation = recovery.Situation(
                health[submission.id].has_answered, failure, is_shared, self._past_outages[submission.id]
            )
            self._outages[submission.id], found = recovery.recover(
                submission, self._outages.get(submission.id), situation, now
            )
            yield from found

    def _remember_ended_outages(self, deployed: Sequence[Submission], down: Sequence[Submission]) -> None:
        for id in self._outages.keys() - {submission.id for submission in down}:
            if (outage := self._outages.pop(id)).is_own:
                self._past_outages[id].append(outage)
        self._past_outages = {s.id: self._past_outages.get(s.id, [])[-recovery.RELAPSES :] for s in deployed}

    def check_on_schedule(self, now: float) -> Iterable[Decision]:
        deployed = self._registry.find([Status.DEPLOYED])
        if not duties.next_check(deployed, self._watch, self._rest_until, now):
            return []
        up = {id for id, health in evidence.health().items() if health.has_answered and not health.is_down}
        return duties.next_check([s for s in deployed if s.id in up], self._watch, self._rest_until, now)

    def advance_rollouts(self, now: float) -> Iterable[Decision]:
        deployed = self._registry.find([Status.DEPLOYED])
        for canary in (submission for submission in deployed if submission.is_canary):
            if not (older := incumbents(canary, deployed)):
                yield decisions.Replace(canary)
                continue
            live = {id for id, health in evidence.health().items() if health.is_live}
            incumbent = next((submission for submission in older if submission.id in live), older[0])
            own, theirs = (evidence.attempts(s, rollouts.evidence_since(canary, now)) for s in (canary, incumbent))
            yield from rollouts.advance(canary, own, incumbent, theirs, live, now)

    def count_votes(self, now: float) -> Iterable[Decision]:
        if not (tallies := self._registry.tallies()):
            return []
        health = evidence.health()
        live = [s for s in self._registry.find([Status.DEPLOYED]) if s.id in health and health[s.id].is_live]
        return duties.count_votes(live, tallies.values(), self._watch)

    def announce(self, now: float) -> Iterable[Decision]:
        self._webhook.deliver(now)
        return []

    def clean_up(self, now: float) -> Iterable[Decision]:
        Preferences(self._registry.engine).forget_old(now)
        yield from duties.expire(self._registry.find([Status.INACTIVE]), self._watch, now)
        self._remove_ended_artifacts()

    def _remove_ended_artifacts(self) -> None:
        """Removes the artifacts of failed and torn-down submissions, including any that a crash or a refusal left."""
        if not (
            ended := [s for s in self._registry.find([Status.FAILED, Status.TORNDOWN]) if s.id not in self._cleared]
        ):
            return
        if not self._fleet.artifacts.is_reachable():
            return
        stored = self._fleet.artifacts.ids()
        gone = {s.id for s in ended if not (s.id in stored or s.flags) or self._fleet.remove_artifacts(s.id)}
        if gone and not self._fleet.artifacts.is_local:
            applications.clear_caches(gone)
        self._cleared |= gone

    def _apply(self, decision: Decision, now: float) -> None:
        fleet, id = self._fleet, decision.submission.id
        match decision:
            case decisions.FinishPipeline():
                with fleet.lock(id, wait=False) as held:
                    if held:
                        pipeline.finish(fleet, id)
            case decisions.StressCheck(submission):
                self._check(submission, now)
            case decisions.SetWeight(submission, ramp):
                with fleet.naming(submission.name):
                    current = self._registry.get(id)
                    if current.is_canary and not current.is_paused and current.ramp < ramp:  # no one acted meanwhile
                        actions.set_weight(fleet, current, ramp)
            case decisions.Replace(submission):
                actions.complete_rollout(fleet, submission)
            case decisions.Remove(submission, cause, reason, figures):
                fleet.removals.remove(submission, cause, reason, figures)
            case decisions.Flag(submission, cause, message):
                if self._registry.get(id).status == submission.status:
                    self._registry.flag(id, cause, message)
            case decisions.Restart(submission):
                fleet.hosting.restart(submission)
            case decisions.TearDown(submission, reason):
                with fleet.lock(id, wait=False) as held:
                    if held and self._registry.get(id) == submission:  # it was not redeployed meanwhile
                        self._registry.move(id, Status.TORNDOWN, reason)
                        self._registry.set_entry(stress_inputs_key(id), None)
            case _:
                assert_never(decision)

    def _check(self, submission: Submission, started: float) -> None:
        try:
            if check := self._fleet.checks.run_on_schedule(submission):
                self._fleet.removals.count(check)
        finally:
            self._rest_until = duties.end_of_rest(started, self._clock(), self._watch)
            self._registry.update(submission.id, checked_at=started)  # a period runs from start to start
