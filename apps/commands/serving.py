"""Commands on the service and on stored submissions."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from apps.cluster import connection
from apps.commands import overview
from apps.result import Result, milliseconds, table
from conf.errors import InputError
from conf.load import flatten, override
from conf.progress import heartbeat
from conf.schema import Settings
from registry.stores import Stores
from registry.submission import Cause, Status
from serve import service
from serve.control import applications, evidence
from serve.control.actions import ACTIONS
from serve.control.fleet import Fleet, Service, WrongStatusError

log = logging.getLogger("seatrial")
logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)


def is_lasting() -> bool:
    return connection.has_address() or connection.service() is not None


def check_address(settings: Settings) -> None:
    """Checks the endpoint's address early. On a lasting cluster the port may be our own, which only it can tell."""
    if not is_lasting():
        service.check_address(settings.serve)


@contextlib.contextmanager
def fleet_for(settings: Settings) -> Iterator[Fleet]:
    check_address(settings)
    with connection.connected() as lasting:
        yield service.join(Stores.from_environment(), settings, supervised=lasting)


def up(settings: Settings) -> Result:
    stores = Stores.from_environment()
    stores.registry()  # a registry that does not open must not leave a cluster behind
    with contextlib.ExitStack() as on_failure:
        with connection.starting_alone():
            if not is_lasting():
                service.check_address(settings.serve)
                if settings.serve.jobs_port:
                    service.check_port("serve.jobs_port", "127.0.0.1", settings.serve.jobs_port)
                on_failure.callback(connection.stop_service)
                connection.start_service(settings.serve.jobs_port)
        with connection.connected():
            if not applications.is_supervised():  # replicas that did not start last time get a new chance
                for submission in stores.registry().find([Status.DEPLOYED]):
                    stores.registry().flag(submission.id, Cause.DOWN, None)
            fleet = service.join(stores, with_located_files(settings), supervised=True)
            running, defaults = flatten(fleet.service.settings), flatten(Settings())
            if ignored := [
                key
                for key, value in flatten(with_located_files(settings)).items()
                if value not in (running[key], defaults[key])
            ]:
                raise InputError(f"The service is already up, with another {ignored[0]}: run `seatrial down` first.")
            applications.wait_for(applications.SUPERVISOR, settings.serve.start_timeout_s)
            _wait_for_replicas(fleet, settings.serve.start_timeout_s)
        on_failure.pop_all()
    return overview.status()


@heartbeat("Waiting for the deployed models", announce=False)
def _wait_for_replicas(fleet: Fleet, timeout_s: float) -> None:
    """Waits until each deployed submission answers, or the supervisor has flagged or deactivated it."""
    deadline = time.monotonic() + timeout_s
    while True:
        starting = [s for s in fleet.registry.find([Status.DEPLOYED]) if Cause.DOWN not in s.flags]
        running = applications.running()
        ready = evidence.probed([s for s in starting if running.get(s.application) == applications.RUNNING])
        late = {s.id for s in starting} - {s.id for s, health in ready if not health.missed_probes}
        if not late:
            return
        if time.monotonic() > deadline:
            log.warning(f"Still starting: {', '.join(sorted(late))}.")
            return
        time.sleep(0.3)


def down() -> Result:
    head = connection.service()
    if connection.has_address() and not (head and os.environ["RAY_ADDRESS"] == head.address):
        with connection.connected():
            service.leave()
    else:
        connection.stop_service()
    Stores.from_environment().registry().set_entry("service", None)
    return overview.status()


def _with_overrides(id: str, overrides: list[str], action: str) -> Settings:
    submission = Stores.from_environment().registry().get(id)
    if submission.status not in (Status.DEPLOYED, Status.INACTIVE):
        raise WrongStatusError.of(submission, action)
    return with_located_files(override(submission.settings, overrides))


def stress(id: str, overrides: list[str]) -> Result:
    settings = _with_overrides(id, overrides, "stress-checked")
    with fleet_for(settings) as fleet:
        submission = fleet.stress(id, settings)
    if not settings.sweep:
        check = submission.figures["stress"]
        lines = (
            f"This check: {check['verdict']}; {check['reason']}.",
            f"Its samples are in {check['samples']}.",
        )
        return overview.one(submission, check["verdict"] == "pass", *lines)
    sweep = submission.figures["sweep"]
    rows = (
        [
            f"{r['rate']:.3g}",
            *(milliseconds(r["percentiles_ms"], p) for p in ("p50", "p95")),
            r["failures"],
            r["verdict"],
        ]
        for r in sorted(sweep["rounds"], key=lambda r: r["rate"])
    )
    rounds = table(["requests/s", "p50 ms", "p95 ms", "failures", "verdict"], rows)
    return overview.one(submission, bool(sweep["max_rate"]), rounds, sweep["summary"])


def redeploy(id: str, overrides: list[str]) -> Result:
    settings = _with_overrides(id, overrides, "redeployed")
    with fleet_for(settings) as fleet:
        submission = fleet.redeploy(id, settings)
    return overview.one(submission, submission.status == Status.DEPLOYED)


def act(action: str, target: str) -> Result:
    """Runs an action that takes no settings. With the service down, only the registry and the artifacts change."""
    stores = Stores.from_environment()
    if action != "rollback":
        stores.registry().get(target)
    with connection.connected() if is_lasting() else contextlib.nullcontext():
        submission = ACTIONS[action](Fleet(stores, service.current() or Service("", {})), target)
    return overview.one(submission, Cause.ARTIFACTS not in submission.flags)


def with_located_files(settings: Settings) -> Settings:
    """Names the files of a submission's settings so that a process in another folder finds them."""
    files = {"stress.inputs": settings.stress.inputs, "quality.data": settings.quality.data}
    files["quant.distilled"] = settings.quant.distilled
    local = {key: name for key, name in files.items() if name and "://" not in name}
    return settings.with_values({key: str(Path(name).expanduser().absolute()) for key, name in local.items()})
