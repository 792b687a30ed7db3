"""MLflow's own server needs an environment of its own. MLFLOW_SERVER names its `mlflow` program."""

import logging
import os
import shutil

import httpx
import psutil
import pytest

from tests.support import servers
from train.launch import tracking
from train.run.folder import RunFolder


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    copy = RunFolder(str(shutil.copytree(trained, tmp_path / "run")))
    copy.write("run.json", (plan := copy.read_plan()) | {"settings": plan["settings"] | {"train.report_to": "mlflow"}})
    os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{servers.free_port()}"
    return copy


def test_a_tracker_that_is_down_only_gives_a_warning_and_telemetry_is_off(run, caplog):
    with caplog.at_level(logging.WARNING), tracking.reporting(run):
        pass
    assert ("MLflow lacks part of this run" in caplog.text, os.environ["MLFLOW_DISABLE_TELEMETRY"]) == (True, "true")


def test_without_a_server_address_the_command_is_refused_at_once(command, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    result = command("train", "train.report_to=mlflow")
    assert (result.exit_status, "set MLFLOW_TRACKING_URI" in result.data["error"]) == (2, True)


@pytest.mark.slow
@pytest.mark.extended
def test_a_real_server_gets_the_settings_each_step_once_and_the_models_place(run, tmp_path):
    url, program = os.environ["MLFLOW_TRACKING_URI"], servers.program(os.environ.get("MLFLOW_SERVER", "mlflow-server"))
    with tracking.reporting(run):  # the server is not there yet
        pass
    command = [
        program,
        "server",
        f"--backend-store-uri=sqlite:///{tmp_path}/db",
        "--workers=1",
        f"--port={url.split(':')[-1]}",
    ]
    quiet = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with servers.running(command, cwd=tmp_path, env=quiet) as server:
        try:
            servers.eventually(lambda: httpx.get(f"{url}/health").is_success, ignoring=[httpx.TransportError])
            for _ in range(2):
                with tracking.reporting(run):
                    pass
            api, id = f"{url}/api/2.0/mlflow", run.read("mlflow.json")["run_id"]
            shown = httpx.get(f"{api}/runs/get", params={"run_id": id}).json()["run"]
            curve = httpx.get(
                f"{api}/metrics/get-history", params={"run_id": id, "metric_key": "loss", "max_results": 999}
            ).json()
        finally:
            for child in psutil.Process(server.pid).children(recursive=True):
                child.kill()
    params, tags, metrics = (
        {x["key"]: x["value"] for x in shown["data"][part]} for part in ("params", "tags", "metrics")
    )
    assert (shown["info"]["status"], params["train.lr"], tags["seatrial.model"]) == (
        "FINISHED",
        "0.005",
        str(run / "model"),
    )
    assert [point["value"] for point in sorted(curve["metrics"], key=lambda x: x["step"])] == [
        row["loss"] for row in run.read_log("metrics.jsonl")
    ]
    assert metrics["final_accuracy"] == run.read("result.json")["metrics"]["accuracy"]
