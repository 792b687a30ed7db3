"""Copies a run's settings, curves and result to MLflow, on a thread that the run never depends on."""

import importlib.util
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from conf.errors import InputError
from conf.schema import Settings
from train.run import folder as files
from train.run.folder import RunFolder
from train.run.plan import Plan

log = logging.getLogger("seatrial")

STATE = "mlflow.json"  # in the run's folder: its id there, and the last step that was sent
POLL_S, LAST_WAIT_S = 5, 30
BATCH, PARAMETER_CHARACTERS = 1000, 6000  # MLflow's limits
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}


def check(settings: Settings) -> None:
    if settings.train.report_to and not importlib.util.find_spec("mlflow"):
        raise InputError("train.report_to=mlflow needs Seatrial's mlflow extra: install it.")
    if settings.train.report_to and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError("train.report_to=mlflow needs a server: set MLFLOW_TRACKING_URI.")


def environment() -> dict[str, str]:
    """Returns what another process needs to reach the same server."""
    return {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}


@contextmanager
def reporting(run: RunFolder) -> Iterator[None]:
    if not (plan := run.read_plan()) or not plan["settings"].get("train.report_to"):
        yield
        return
    ended, end_status, problems = threading.Event(), ["FAILED"], list[str]()

    def follow() -> None:
        is_last = False
        while not is_last:
            is_last = ended.is_set()
            try:
                _send(run, end_status[0] if is_last else "RUNNING")
                problems.clear()
            except Exception as error:  # whatever its client raises
                problems[:] = [" ".join(str(error).split())[:200]]
            ended.wait(POLL_S)

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
        end_status[0] = "FINISHED" if run.read(files.RESULT) else "KILLED"
    finally:
        ended.set()
        thread.join(LAST_WAIT_S)
        if thread.is_alive() or problems:
            cause = "".join(problems) or "it does not answer"
            log.warning(f"MLflow lacks part of this run, which the same command sends again: {cause}")


def _send(run: RunFolder, status: str) -> None:
    os.environ |= _IMPATIENT | dict(os.environ) | _QUIET
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, state = MlflowClient(), run.read(STATE)
    if not state:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "seatrial")
        experiment = (
            found.experiment_id if (found := client.get_experiment_by_name(name)) else client.create_experiment(name)
        )
        created = client.create_run(experiment, run_name=(run / "").name, tags={"seatrial.run": run.location})
        run.write(STATE, state := {"run_id": created.info.run_id, "step": None})
    id, now = state["run_id"], int(1000 * time.time())
    if state["step"] is None:
        settings = Plan.from_json(run.read(files.PLAN)).lineage(run.location)["settings"]
        client.log_batch(id, params=[Param(key, str(x)[:PARAMETER_CHARACTERS]) for key, x in settings.items()])
        run.write(STATE, state := state | {"step": 0})

    def points(figures: Mapping[str, float], step: int, prefix: str = "") -> list[object]:
        return [Metric(prefix + key, value, now, step) for key, value in figures.items() if key != "global_step"]

    rows = iter(run.read_log(files.METRICS)[state["step"] :])
    while part := list(itertools.islice(rows, BATCH // 25)):
        client.log_batch(id, [point for row in part for point in points(row, row["global_step"])])
        run.write(STATE, state := state | {"step": part[-1]["global_step"]})
    if status == "FINISHED":
        final = {key: x for key, x in run.read(files.RESULT)["metrics"].items() if isinstance(x, int | float)}
        client.log_batch(id, points(final, state["step"], "final_"))
        client.set_tag(id, "seatrial.model", str(run / files.MODEL))
    if status == "RUNNING":
        client.update_run(id, status)
    else:
        client.set_terminated(id, status)
