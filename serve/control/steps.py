"""The supervisor's duties, one step at a time: each reads the facts, asks `serve.policy.duties`, and acts."""

from collections.abc import Callable, Iterable
from typing import assert_never

from registry.preferences import Preferences
from registry.submission import Status, Submission
from serve.control import applications, pipeline
from serve.control.fleet import Fleet
from serve.policy import duties
from serve.policy.duties import Decision
from serve.policy.routing import incumbents

Step = Callable[[float], Iterable[Decision]]  # takes the time; each decision is applied before the next is asked for


class Steps:
    def __init__(self, fleet: Fleet, clock: Callable[[], float]) -> None:
        self._fleet, self._clock = fleet, clock
        self._registry, self._watch = fleet.registry, fleet.service.settings.watch
        self._rest_until = 0.0
        self._cleared: set[str] = set()

    def run(self, step: Step) -> None:
        for decision in step(now := self._clock()):
            self._apply(decision, now)

    def reconcile(self, now: float) -> Iterable[Decision]:
        return self._fleet.hosting.reconcile()

    def finish_pipelines(self, now: float) -> Iterable[Decision]:
        return duties.unclaimed_pipelines(self._registry.find([Status.PENDING]), now)

    def check_on_schedule(self, now: float) -> Iterable[Decision]:
        due = duties.due_for_check(self._registry.find([Status.DEPLOYED]), self._watch, self._rest_until, now)
        return duties.next_check(due, applications.running()) if due else []

    def advance_rollouts(self, now: float) -> Iterable[Decision]:
        deployed = self._registry.find([Status.DEPLOYED])
        for submission in (s for s in deployed if s.ramp < 1):
            ids = [submission.id, *(older.id for older in incumbents(submission, deployed)[:1])]
            if (found := applications.ask_gateway("live_samples", ids, submission.changed_at)) is not None:
                samples, *others = found
                yield from duties.advance_rollout(submission, deployed, samples, others[0] if others else [], now)

    def count_votes(self, now: float) -> Iterable[Decision]:
        deployed = self._registry.find([Status.DEPLOYED])
        return duties.count_votes(deployed, self._registry.tallies().values(), self._watch)

    def clean_up(self, now: float) -> Iterable[Decision]:
        Preferences(self._registry.engine).forget_old(now)
        yield from duties.expire(self._registry.find([Status.INACTIVE]), self._watch, now)
        self._remove_ended_artifacts()

    def _remove_ended_artifacts(self) -> None:
        """Removes the artifacts of failed and torn-down submissions, including any that a crash left."""
        if ended := {s.id for s in self._registry.find([Status.FAILED, Status.TORNDOWN])} - self._cleared:
            for id in ended & self._fleet.artifacts.ids():
                self._fleet.artifacts.remove(id)
            if not self._fleet.artifacts.is_local:
                applications.clear_caches(ended)
            self._cleared |= ended

    def _apply(self, decision: Decision, now: float) -> None:
        fleet, id = self._fleet, decision.submission.id
        match decision:
            case duties.FinishPipeline():
                with fleet.lock(id, wait=False) as held:
                    if held:
                        pipeline.finish(fleet, id)
            case duties.StressCheck(submission):
                self._check(submission, now)
            case duties.SetWeight(_, ramp):
                self._registry.update(id, ramp=ramp)
                self._registry.log(id, "rollout", "ramp", f"Its weight is {ramp:g}.", figures={"ramp": ramp})
            case duties.Deactivate(_, reason):
                fleet.deactivate(id, reason)
            case duties.DeactivateUnlessSpared(_, reason, figures):
                fleet.deactivate_unless_spared(id, reason, figures)
            case duties.Flag(submission, message):
                fleet.flag(submission, message)
            case duties.TearDown(submission, reason):
                with fleet.lock(id, wait=False) as held:
                    if held and self._registry.get(id) == submission:  # it was not redeployed meanwhile
                        self._registry.move(id, Status.TORNDOWN, reason)
            case _:
                assert_never(decision)

    def _check(self, submission: Submission, started: float) -> None:
        try:
            self._fleet.stress(submission.id, submission.settings, "schedule")
        finally:
            self._registry.update(submission.id, checked_at=started)  # a period runs from start to start
            self._rest_until = duties.end_of_rest(started, self._clock(), self._watch)
