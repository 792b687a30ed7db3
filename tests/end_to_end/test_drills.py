"""Kills at many moments. Each starts several clusters, so only `make drills` runs them."""

import json
import random
import signal
import time

import pytest

from tests.support import servers
from tests.support.command import BRIEF_CHECK, Seatrial

pytestmark = [pytest.mark.slow, pytest.mark.drill]


@pytest.fixture
def seatrial(tmp_path):
    yield (command := Seatrial(tmp_path))
    command.kill()


@pytest.fixture
def training(base, tickets):
    return f"model.base={base}", f"data.train={tickets}", "train.batch_size=6", "model.lora_dropout=0.1"


def steps_made(run):
    return len((run / "metrics.jsonl").read_bytes().splitlines()) if (run / "metrics.jsonl").exists() else 0


def test_kills_of_workers_and_of_the_whole_job_change_no_bit(seatrial, training, tmp_path):
    settings = *training, "train.steps=120", "train.workers=2", "train.checkpoint_every=7"
    run, moments = tmp_path / "broken", random.Random(0)
    job = seatrial.start("train", *settings, f"out={run}")
    for victim, step in zip(
        ["worker", "job", "worker", "job"], sorted(moments.sample(range(5, 110, 12), 4)), strict=True
    ):
        servers.eventually(lambda step=step: steps_made(run) >= step, 300)
        time.sleep(moments.random() / 10)
        if victim == "job":
            seatrial.kill()
            job.communicate()
            job = seatrial.start("train", *settings, f"out={run}")
        else:
            pid = json.loads(moments.choice((run / "workers.jsonl").read_text().splitlines()[-2:]))["pid"]
            next(process for process in seatrial.processes() if process.pid == pid).kill()
    errors = job.communicate(timeout=600)[1]
    assert job.returncode == 0, errors
    assert seatrial("audit", run)["attempts"] == 5
    seatrial("train", *settings, f"out={tmp_path}/unbroken")
    for name in ("adapter_model.safetensors", "joint_head.safetensors"):
        assert (run / "model" / name).read_bytes() == (tmp_path / "unbroken/model" / name).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_command_that_is_ended_leaves_no_process(seatrial, training, tmp_path, number):
    job = seatrial.start("train", *training, "train.steps=5000", f"out={tmp_path}/run")
    servers.eventually(lambda: steps_made(tmp_path / "run"), 300)
    job.send_signal(number)
    job.communicate(timeout=120)
    assert job.returncode == (130 if number == signal.SIGINT else -number)
    servers.eventually(lambda: not seatrial.processes(), 30)


def test_the_probe_proves_both_phases_and_an_exact_resume(seatrial, training):
    report = seatrial("probe", *training)
    assert (report["status"], list(report["phases"]), report["resume_difference"]) == ("passed", ["head", "lora"], 0)
    assert "grad_abs_sum_lora" not in report["phases"]["head"]["steps"][0]
    assert all(step["grad_abs_sum_lora"] > 0 for step in report["phases"]["lora"]["steps"])


def test_a_kill_in_each_stage_of_the_pipeline_loses_nothing(seatrial, trained, base):
    settings = *BRIEF_CHECK, f"serve.allowed_folders=[{trained},{base}]", "stress.rate=5"
    deployed = []
    with seatrial.up(*settings):
        for stage in ("convert", "deploy", "stress"):
            id = seatrial.post(trained / "model", "tickets")
            servers.eventually(lambda id=id, stage=stage: seatrial.registry.events(id)[-1].name == stage)
            time.sleep(2)
            seatrial.kill()
            before = {other: seatrial.registry.events(other) for other in (*deployed, id)}
            seatrial("up", f"serve.port={seatrial.port}", *settings)
            assert [seatrial.ask(other).status_code for other in deployed] == [200] * len(deployed)
            assert (seatrial.settled(id).status, seatrial.registry.get(id).attempts) == ("deployed", 2)
            assert all(seatrial.registry.events(other)[: len(events)] == events for other, events in before.items())
            deployed.append(id)
            vote = {"request_id": seatrial.ask(id).json()["x_request_id"], "thumb": "up"}
            seatrial.http.post("/v1/feedback", json=vote)
            assert seatrial.registry.tallies()["tickets"] == {(other, None): 1 for other in deployed}
        stored = sorted(str(path.relative_to(seatrial.home)) for path in seatrial.home.glob("artifacts/*/*"))
        assert (stored, len(seatrial.processes("seatrial-model-"))) == (
            [f"artifacts/{id}/model" for id in sorted(deployed)],
            3,
        )
