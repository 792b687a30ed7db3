"""What can be done to a submission once it is stored. Each action is safe to repeat."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from conf.body import Body
from conf.errors import CheckError, InputError
from conf.load import restore
from conf.schema import Settings, StoredSettings
from load_tests.report import Sample
from registry.artifacts import MANIFEST
from registry.lease import lease
from registry.store import Evidence, stored_form
from registry.stores import Stores
from registry.submission import Status, Submission, SubmissionUpdate
from serve.control import applications
from serve.control.checks import Checks
from serve.control.hosting import Hosting
from serve.control.placement import GpuPlacer
from serve.policy.routing import first_ramp, incumbents
from serve.policy.verdicts import Outcome, Verdict, spared_by, strikes_after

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
        self.lock = self.hosting.lock

    @contextlib.contextmanager
    def stage(self, id: str, name: str) -> Iterator[None]:
        self.registry.log(id, "stage", name, "started")
        log.info(f"{id}: {name}")
        started, outcome = time.monotonic(), "failed"
        try:
            yield
            outcome = "done"
        finally:
            self.registry.log(id, "stage", name, outcome, seconds=(seconds := time.monotonic() - started))
            log.info(f"{id}: {name} {outcome} in {seconds:.1f} s")

    def deploy_and_check(self, id: str, origin: str) -> None:
        """Starts the replicas and stresses them. Only a pass brings traffic. The caller holds its lock."""
        submission = self.registry.get(id)
        with self.stage(id, "deploy"):
            self.hosting.ensure(submission)
            self._record_shortcuts(submission)
        with self.stage(id, "stress"):
            verdict = self.checks.run(submission, submission.settings, origin)
        figures = self.registry.get(id).figures["stress"]
        if verdict.outcome == Outcome.PASS:
            older = incumbents(submission, self.registry.find([Status.DEPLOYED], submission.name))
            ramp = first_ramp(submission.settings.rollout) if older else 1.0
            self.registry.move(id, Status.DEPLOYED, f"Passed its stress check: {verdict.reason}.", figures, ramp=ramp)
        else:
            word = "Failed its" if verdict.outcome == Outcome.FAIL else "Had an inconclusive"
            reason = f"{word} stress check: {verdict.reason}."
            if not self.registry.move(id, Status.INACTIVE, reason, figures):  # it was inactive already
                self.registry.update(id, reason=reason, changed_at=time.time())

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
            self.artifacts.remove(id)
            if not self.artifacts.is_local:
                applications.clear_caches([id])
        return submission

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
            for key in ("chat.reward", "chat.share_base"):
                if stored_form(settings)[key] != stored_form(submission.settings)[key]:
                    raise InputError(f"{key} decides what is stored of {id}: submit the model again to change it.")
            becomes_fp8 = settings.engine.activations == "fp8" and submission.settings.engine.activations != "fp8"
            if becomes_fp8 and submission.precision == "fp4":
                raise InputError("engine.activations=fp8 must pass the fidelity gate: submit the model again with it.")
            self.registry.update(id, stored_settings=stored_form(settings))
            try:
                self.deploy_and_check(id, "redeploy")
            except CheckError as error:
                self.registry.update(id, reason=str(error))
            finally:
                self.clean_up(id)
            return self.registry.get(id)

    def stress(self, id: str, settings: Settings, origin: str = "by hand") -> Submission:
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
            verdict = self.checks.run(submission, settings, origin)
        return self._count(id, verdict)

    def hand_in(self, id: str, samples: Sequence[Sample]) -> Submission:
        submission = self.stored(id, "stress-checked")
        return self._count(id, self.checks.record(submission, samples, submission.settings.slo, "handed in"))

    def _count(self, id: str, verdict: Verdict) -> Submission:
        if (submission := self.registry.get(id)).status == Status.DEPLOYED:
            strikes = strikes_after(submission.strikes, verdict.outcome)
            changes = SubmissionUpdate(strikes=strikes)
            if submission.strikes and not strikes:  # its failed checks were the reason for any flag
                changes["flag"] = None
            self.registry.update(id, **changes)
            if verdict.outcome == Outcome.FAIL and strikes >= self.service.settings.watch.failures:
                reason = f"Failed {strikes} stress checks in a row: {verdict.reason}."
                self.deactivate_unless_spared(id, reason, submission.figures["stress"])
        return self.registry.get(id)

    def deactivate_unless_spared(self, id: str, reason: str, figures: Evidence | None = None) -> None:
        """Deactivates a submission that the policy has found wanting, unless a rule spares it."""
        name = self.registry.get(id).name
        with lease(self.registry.engine, f"name/{name}"):  # or two could each count on the other staying
            live = {s.id: s for s in self.registry.find([Status.DEPLOYED], name)}
            if id not in live:
                return
            if rule := spared_by(self.service.settings.watch, is_last=len(live) == 1):
                self.flag(live[id], f"{reason} It stays deployed because {rule}.", figures)
            else:
                self.deactivate(id, reason, figures)

    def flag(self, submission: Submission, message: str, figures: Evidence | None = None) -> None:
        if message != submission.flag:
            self.registry.update(submission.id, flag=message)
        if not submission.flag:
            self.registry.log(submission.id, "flag", "flagged", message, figures=figures)
