"""The one pipeline: convert and store, deploy, stress, score. Every stage can be run again after a crash."""

import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from conf.body import Body
from conf.errors import CheckError, InputError, OutageError, shortage
from conf.home import home
from conf.logs import keep_log
from modeling.backends.placement import Footprint, Need, NoRoomError
from modeling.folder.gate_rows import GateRow
from registry.database import AWAY
from registry.lease import LeaseLostError
from registry.submission import Status, Submission, SubmissionUpdate
from serve.control.fleet import Fleet

log = logging.getLogger("seatrial")

MAX_ATTEMPTS = 3
OUTAGE_PAUSE_S = 5
OUTAGES = OutageError, *AWAY


def inputs_key(id: str) -> str:
    """Returns the key of the registry entry with the requests that a submission is calibrated and stressed on."""
    return f"inputs/{id}"


def gate_rows_key(id: str) -> str:
    """Returns the key of the registry entry with the rows that a command read from `quality.data`."""
    return f"gate-rows/{id}"


def allowed_folders(fleet: Fleet) -> list[str]:
    return [str(fleet.stores.home / "runs"), *fleet.service.settings.serve.allowed_folders]


def finish(fleet: Fleet, id: str, is_command: bool = False, deploy: bool = True) -> Submission:
    """Takes a pending submission to deployed, inactive or failed. The caller holds its lock.

    Without `deploy`, one that could be stored stays pending. So does one whose storage or database is away for longer
    than `serve.start_timeout_s`, and then OutageError is raised.
    """
    registry, submission = fleet.registry, fleet.registry.get(id)
    if submission.status != Status.PENDING:
        return submission
    try:
        if submission.attempts >= MAX_ATTEMPTS:
            raise CheckError(f"Its pipeline was cut off {MAX_ATTEMPTS} times.")
        registry.update(id, attempts=submission.attempts + 1)
        _outlasting_outages(partial(_run_stages, fleet, id, is_command, deploy), submission)
        if not deploy:
            registry.update(id, attempts=submission.attempts)
            return registry.get(id)
    except OUTAGES:
        with contextlib.suppress(*AWAY):
            registry.update(id, attempts=submission.attempts)
        raise
    except LeaseLostError:
        raise
    except NoRoomError as error:
        if registry.get(id).artifact_hash:
            registry.move(id, Status.INACTIVE, f"{error} Then run `seatrial redeploy {id}`.")
        else:
            registry.move(id, Status.FAILED, str(error))
    except (CheckError, InputError) as error:
        registry.move(id, Status.FAILED, str(getattr(error, "cause", error)))  # Ray wraps a task's error
    except Exception as error:
        log.exception(f"{id}: its pipeline failed")
        reason = shortage(error) or f"Its pipeline failed: {getattr(error, 'cause', error)!r}"
        registry.move(id, Status.FAILED, reason[:1000])
    for key in (inputs_key(id), gate_rows_key(id)):
        registry.set_entry(key, None)
    return fleet.clean_up(id)


def _run_stages(fleet: Fleet, id: str, is_command: bool, deploy: bool) -> None:
    if not (submission := fleet.registry.get(id)).artifact_hash:
        if any(other.artifact_hash for other in fleet.registry.find([Status.DEPLOYED, Status.INACTIVE])):
            fleet.artifacts.check_root()  # or it would be made anew, beneath the disk that is not mounted
        with fleet.stage(id, "convert"):
            fleet.registry.update(id, **_convert(fleet, submission, is_command))
        if cause := fleet.registry.get(id).figures.get("proof", {}).get("plain_because"):
            fleet.registry.log(id, "shortcut", "proof", message := f"The model takes the slower plain path: {cause}.")
            log.info(f"{id}: {message}")
    if deploy and submission.status == Status.PENDING:
        fleet.deploy_and_check(id, "pipeline")


def _outlasting_outages(work: Callable[[], None], submission: Submission) -> None:
    deadline = None
    while True:
        try:
            return work()
        except OUTAGES as error:
            cause = str(getattr(error, "cause", error)).splitlines()[0]
            deadline = deadline or time.monotonic() + submission.settings.serve.start_timeout_s
            if time.monotonic() > deadline:
                raise OutageError(
                    f"{submission.id} stays pending, and the service will try it again. {cause}"
                ) from None
            log.warning(f"{submission.id}: trying again in {OUTAGE_PAUSE_S} s. {cause}")
            time.sleep(OUTAGE_PAUSE_S)


def _convert(fleet: Fleet, submission: Submission, is_command: bool) -> SubmissionUpdate:
    allowed = allowed_folders(fleet) if submission.confined else None
    inputs, rows = (fleet.registry.entry(key(submission.id)) for key in (inputs_key, gate_rows_key))
    arguments = submission, fleet.stores.artifacts_url, allowed, inputs, rows
    names_a_file = Path(submission.model).is_absolute() or (submission.settings.quality.data and not rows)
    on_this_disk, gpus = names_a_file or fleet.artifacts.is_local, 0.0
    if device_bytes := fleet.placer.device_bytes():
        if is_command:
            need, footprint = _estimate(submission, allowed)
        else:
            need, footprint = ray.get(ray.remote(max_calls=1, num_cpus=0)(_estimate).remote(submission, allowed))
        if footprint:  # a conversion may take an hour, so replicas that would find no room are refused before it
            fleet.placer.reserve(fleet.placer.replicas_of(submission, footprint))
        if submission.settings.engine.name == "vllm" and need.share_of(device_bytes) > 1:
            is_command = False  # it outgrows one GPU, so it is converted in a process that sees none
        else:
            gpus = fleet.placer.reserve(need)
    # A fresh process, which gives its memory back.
    task = ray.remote(max_calls=1, num_cpus=0, num_gpus=gpus, max_retries=1)(_task)
    if on_this_disk and not gpus:
        if is_command:  # it has imported torch already, and will end soon
            return _task(*arguments)
        here = ray.get_runtime_context().get_node_id()
        task = task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False))
    work = task.remote(*arguments)
    try:
        return ray.get(work)
    except KeyboardInterrupt:
        ray.cancel(work, force=True)
        raise


def _estimate(submission: Submission, allowed: list[str] | None) -> tuple[Need, Footprint | None]:
    from serve.control.conversion import estimate

    return estimate(submission, allowed)


def _task(
    submission: Submission,
    artifacts_url: str,
    allowed: list[str] | None,
    inputs: list[Body] | None,
    rows: list[GateRow] | None,
) -> SubmissionUpdate:
    from serve.control.conversion import convert  # only this process needs torch

    keep_log(home(), submission.id)
    return convert(submission, artifacts_url, allowed, inputs, rows)
