"""What can be done to a submission once it is stored. Each action is safe to repeat."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from conf.body import Body
from conf.errors import CheckError, InputError
from conf.kinds import served_kinds
from conf.load import restore
from conf.progress import heartbeat
from conf.schema import Settings, StoredSettings
from load_tests.inputs import check_sizes, read_inputs
from load_tests.report import Sample
from registry.artifacts import MANIFEST
from registry.figures import QualityFigures
from registry.lease import LeaseLostError
from registry.store import Evidence, stored_form
from registry.stores import Stores
from registry.submission import Cause, Status, Submission
from serve.control import applications, evidence, quality
from serve.control.checks import BY_HAND, HANDED_IN, Check, Checks, stress_inputs_key
from serve.control.hosting import Hosting
from serve.control.placement import GpuPlacer
from serve.control.removals import Removals
from serve.policy.routing import first_ramp, incumbents
from serve.policy.verdicts import Outcome

log = logging.getLogger("seatrial")


class WrongStatusError(InputError):
    @classmethod
    def of(cls, submission: Submission, action: str) -> "WrongStatusError":
        return cls(f"{submission.id} is {submission.status}, so it cannot be {action}.")


@dataclass(frozen=True)
class Service:
    """Describes a running gateway: where it is, and the settings that it was started with."""

    url: str
    stored_settings: StoredSettings

    @cached_property
    def settings(self) -> Settings:
        return restore(self.stored_settings)


class Fleet:
    def __init__(self, stores: Stores, service: Service) -> None:
        self.stores, self.service = stores, service
        self.registry, self.artifacts = stores.registry(), stores.artifacts()
        self.checks = Checks(stores, service.url)
        self.placer = GpuPlacer(lambda: self.registry, service.settings.serve.start_timeout_s)
        self.hosting = Hosting(self.registry, stores.artifacts_url, self.placer)
        self.removals = Removals(self.registry, self.hosting, service.settings.watch)
        self.lock, self.naming = self.hosting.lock, self.removals.naming

    @contextlib.contextmanager
    def stage(self, id: str, name: str) -> Iterator[None]:
        self.registry.log(id, "stage", name, "started")
        log.info(f"{id}: {name}")
        started, outcome = time.monotonic(), "failed"
        try:
            with heartbeat(f"{id}: {name}", announce=False):
                yield
            outcome = "done"
        finally:
            self.registry.log(id, "stage", name, outcome, seconds=(seconds := time.monotonic() - started))
            log.info(f"{id}: {name} {outcome} in {seconds:.1f} s")

    def create(self, model: str, precision: str, settings: Settings, confined: bool = False) -> Submission:
        """Adds a pending submission. Its `stress.inputs` are kept in the registry, for every later check."""
        inputs = settings.stress.inputs and read_inputs(
            settings.stress.inputs, settings.kind if settings.kind in served_kinds() else None
        )
        submission = self.registry.create(model, str(settings.name), precision, settings, confined)
        self.registry.set_entry(stress_inputs_key(submission.id), inputs)
        return submission

    def deploy_and_check(self, id: str, origin: str) -> None:
        """Starts the replicas, stresses them and scores them. Only a pass brings traffic. The caller holds its lock."""
        submission = self.registry.get(id)
        with self.stage(id, "deploy"):
            self.hosting.ensure(submission)
            self._record_shortcuts(submission)
        with self.stage(id, "stress"):
            verdict = self.checks.run(submission, submission.settings, origin).verdict
        figures = self.registry.get(id).figures["stress"]
        if verdict.outcome != Outcome.PASS:
            word = "Failed its" if verdict.outcome == Outcome.FAIL else "Had an inconclusive"
            return self._keep_out(id, f"{word} stress check: {verdict.reason}.", figures)
        while True:
            older = self._incumbents(submission)
            if (gate := self._gate(submission, older)) and gate["verdict"] == Outcome.FAIL:
                return self._keep_out(id, f"Failed its quality gate: {gate['reason']}.", gate)
            with self.naming(submission.name):
                if older or not self._incumbents(
                    submission
                ):  # or one was deployed meanwhile, and is yet to be compared
                    ramp = first_ramp(submission.settings.rollout) if older else 1.0
                    self.registry.move(
                        id, Status.DEPLOYED, f"Passed its stress check: {verdict.reason}.", figures, ramp
                    )
                    return

    def _incumbents(self, submission: Submission) -> list[Submission]:
        return incumbents(submission, self.registry.find([Status.DEPLOYED], submission.name))

    def _keep_out(self, id: str, reason: str, figures: Evidence) -> None:
        if not self.registry.move(id, Status.INACTIVE, reason, figures):  # it was inactive already
            self.registry.update(id, reason=reason, changed_at=time.time())
            self.registry.log(id, "status", Status.INACTIVE, reason, figures=figures)

    def _gate(self, submission: Submission, older: Sequence[Submission]) -> QualityFigures | None:
        """Runs the quality gate, if there is an incumbent or a `quality.min` to hold the submission against."""
        settings = submission.settings.quality
        older = [s for s in older if s.kind == submission.kind and settings.max_drop is not None]
        if not older and settings.min is None:
            return None
        with self.stage(submission.id, "quality"):
            if older and not applications.is_supervised():  # a command's own cluster has not started it
                with contextlib.suppress(CheckError):
                    self.hosting.ensure(older[0])
            live = evidence.live(older)
            obstacle = "it has no healthy replica" if older and not live else ""
            with self.checks.alone():
                gate = quality.gate(self.artifacts, submission, next(iter(live or older), None), obstacle)
        self.registry.log(submission.id, "quality", gate["verdict"], gate["reason"], figures=gate)
        self.registry.update(submission.id, figures={"quality_gate": gate})
        log.info(f"{submission.id}: the quality gate says {gate['verdict']}: {gate['reason']}.")
        return gate

    def _record_shortcuts(self, submission: Submission) -> None:
        """Stores the state of each shortcut.

        Where replicas differ, the record shows the one on which a shortcut is not simply on.
        """
        reports = applications.ask_replicas(submission, "shortcuts")
        states = [item for report in reports for item in report.items()]
        shortcuts = dict(sorted(states, key=lambda item: item[1] != "on"))
        self.registry.update(submission.id, figures={"shortcuts": shortcuts})
        for name, state in shortcuts.items():
            if state != "on":
                self.registry.log(submission.id, "shortcut", name, message := f"The shortcut '{name}' is {state}.")
                log.info(f"{submission.id}: {message}")

    def clean_up(self, id: str) -> Submission:
        """Removes what the submission's status no longer needs: first its traffic, then the rest."""
        submission = self.registry.get(id)
        applications.ask_gateway("refresh")
        if submission.status not in (Status.DEPLOYED, Status.PENDING):
            self.hosting.release(submission)
        if submission.status in (Status.FAILED, Status.TORNDOWN):
            self.registry.set_entry(stress_inputs_key(id), None)
            self.remove_artifacts(id)
            if not self.artifacts.is_local:
                applications.clear_caches([id])
        return self.registry.get(id)

    def remove_artifacts(self, id: str) -> bool:
        """Returns whether they are gone. If not, a flag says why, and the supervisor tries again."""
        try:
            self.artifacts.remove(id)
        except LeaseLostError:
            raise
        except CheckError as error:
            self.registry.flag(id, Cause.ARTIFACTS, f"Its artifacts are still stored, and will be tried again. {error}")
            return False
        self.registry.flag(id, Cause.ARTIFACTS, None)
        return True

    def deactivate(self, id: str, reason: str = "Deactivated by hand.", figures: Evidence | None = None) -> Submission:
        if (submission := self.registry.get(id)).status == Status.PENDING:
            raise WrongStatusError.of(submission, "deactivated before its pipeline has ended")
        with self.lock(id):
            self.registry.move(id, Status.INACTIVE, reason, figures)
            return self.clean_up(id)

    def teardown(self, id: str, reason: str = "Torn down by hand.") -> Submission:
        if (submission := self.registry.get(id)).status == Status.PENDING:
            raise WrongStatusError.of(submission, "torn down before its pipeline has ended")
        with self.lock(id):
            self.registry.move(id, Status.TORNDOWN, reason)
            return self.clean_up(id)

    def stored(self, id: str, action: str) -> Submission:
        """Returns the submission, if it has an artifact that can run."""
        if (submission := self.registry.get(id)).status not in (Status.DEPLOYED, Status.INACTIVE):
            raise WrongStatusError.of(submission, action)
        return submission

    def example(self, id: str) -> Body:
        """Returns a request that the submission's model can answer."""
        return json.loads(self.artifacts.read(id, MANIFEST))["examples"][0]["input"]

    def redeploy(self, id: str, settings: Settings) -> Submission:
        """Puts an inactive submission through deployment and a stress check again, under `settings`, which it then
        keeps.
        """
        with self.lock(id):
            submission = self.stored(id, "redeployed")
            if submission.status == Status.DEPLOYED:
                if stored_form(settings) != stored_form(submission.settings):
                    raise InputError(f"{id} is deployed: deactivate it first, then redeploy it with new settings.")
                return submission
            for key in ("chat.reward", "chat.share_base", "quality.data"):
                if stored_form(settings)[key] != stored_form(submission.settings)[key]:
                    raise InputError(f"{key} decides what is stored of {id}: submit the model again to change it.")
            becomes_fp8 = settings.engine.activations == "fp8" and submission.settings.engine.activations != "fp8"
            if becomes_fp8 and submission.precision == "fp4":
                raise InputError("engine.activations=fp8 must pass the fidelity gate: submit the model again with it.")
            check_sizes(str(submission.kind), settings.stress)
            if (name := settings.stress.inputs) and (name != submission.settings.stress.inputs or Path(name).is_file()):
                self.registry.set_entry(stress_inputs_key(id), read_inputs(name, submission.kind))
            self.registry.update(id, stored_settings=stored_form(settings))
            try:
                self.deploy_and_check(id, "redeploy")
            except CheckError as error:
                self.registry.update(id, reason=str(error))
            finally:
                self.clean_up(id)
            return self.registry.get(id)

    def stress(self, id: str, settings: Settings) -> Submission:
        """Runs one check or a sweep, under `settings`. An inactive submission runs for it, and stays inactive."""
        submission = self.stored(id, "stress-checked")
        with contextlib.ExitStack() as stack:
            if submission.status == Status.INACTIVE:
                stack.enter_context(self.lock(id))
                stack.callback(self.clean_up, id)
            self.hosting.ensure(submission)
            if settings.sweep:
                self.checks.sweep(submission, settings)
                return self.registry.get(id)
            check = self.checks.run(submission, settings, BY_HAND)
        return self.removals.count(check)

    def hand_in(self, id: str, samples: Sequence[Sample]) -> Submission:
        """Counts the samples of a load test from elsewhere as a check. The gateway took that test for live traffic."""
        submission, now = self.stored(id, "stress-checked"), time.time()
        check = Check(submission, submission.settings.slo, samples, now, now)
        was_full = Cause.OVERLOADED in submission.flags or check.was_refused
        if was_full and check.verdict.outcome == Outcome.FAIL and not check.is_broken:
            check = replace(check, excuse="it was overloaded")
        self.checks.record(check, HANDED_IN)
        return self.removals.count(check)


Action = Callable[..., Submission]  # takes a fleet and more
