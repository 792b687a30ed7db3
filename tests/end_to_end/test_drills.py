"""Kills at many moments, on real clusters."""

import json
import random
import signal
import time

import pytest

from conf.load import load
from modeling.backends import machine
from tests.support import servers, workers
from tests.support.command import BRIEF_CHECK, Seatrial
from tests.support.workers import FSDP, FULL
from train.run.plan import prepare_run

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


def unbroken_weights(recipe, settings, out):
    prepare_run(load(recipe, [*settings, f"out={out}"]))
    workers.on_two(workers.train, out, out / "home", threads=max(1, machine.cores() // 2))  # as Ray's workers have
    return workers.weights(out)


def kill_a_worker(seatrial, run, chance):
    pid = json.loads(chance.choice((run / "workers.jsonl").read_text().splitlines()))["pid"]
    next(process for process in seatrial.processes() if process.pid == pid).kill()


def test_a_killed_worker_a_killed_command_and_ctrl_c_change_no_bit_and_leave_no_process(seatrial, training, tmp_path):
    settings = *training, "train.steps=120", "train.workers=2", "train.checkpoint_every=7"
    run, moments = tmp_path / "broken", random.Random(0)

    def wait_for(step):
        servers.eventually(lambda: steps_made(run) >= step, 300)
        time.sleep(moments.random() / 10)

    command = seatrial.start("train", *settings, f"out={run}")
    wait_for(10)
    kill_a_worker(seatrial, run, moments)
    for step, number, status in ((30, signal.SIGKILL, -signal.SIGKILL), (60, signal.SIGINT, 130)):
        wait_for(step)
        command.send_signal(number)
        command.communicate(timeout=120)
        assert command.returncode == status
        servers.eventually(lambda: not seatrial.processes(), 30)
        command = seatrial.start("train", *settings, f"out={run}")
    errors = command.communicate(timeout=600)[1]
    assert command.returncode == 0, errors
    assert seatrial("audit", run)["attempts"] == 4
    assert workers.weights(run) == unbroken_weights("decision", settings, tmp_path / "unbroken") != {}


@pytest.mark.extended
@pytest.mark.parametrize("recipe", ["decision", "sft", "dpo", "rl", "flow", "fusion"])
def test_a_killed_worker_changes_no_bit_under_fsdp(seatrial, start_loop, base, tickets, recipe, tmp_path):
    given = workers.recipe_settings(tmp_path, base, f"data.train={tickets}", tmp_path / "teacher")
    if recipe == "fusion":
        start_loop(tmp_path / "teacher", *given["flow"], recipe="flow").train({"worker": "w"})
    settings = [*given[recipe], FSDP, *([FULL] if recipe in ("sft", "dpo", "rl") else []), "train.workers=2"]
    settings += ["train.batch_size=4", "train.steps=40", "train.checkpoint_every=3"]

    command = seatrial.start("train", recipe, *settings, f"out={(run := tmp_path / 'broken')}")
    servers.eventually(lambda: steps_made(run) >= 5 or command.poll() is not None, 300)
    kill_a_worker(seatrial, run, random.Random(recipe))
    errors = command.communicate(timeout=600)[1]
    assert command.returncode == 0, errors
    assert 0 < json.loads((run / "workers.jsonl").read_text().splitlines()[-1])["resumed_from"] < 40
    assert workers.weights(run) == unbroken_weights(recipe, settings, tmp_path / "unbroken") != {}


@pytest.mark.extended
def test_the_probe_proves_both_phases_and_an_exact_resume(seatrial, training):
    report = seatrial("probe", *training)
    assert (report["status"], list(report["phases"]), report["resume_difference"]) == ("passed", ["head", "lora"], 0)
    assert "grad_abs_sum_lora" not in report["phases"]["head"]["steps"][0]
    assert all(step["grad_abs_sum_lora"] > 0 for step in report["phases"]["lora"]["steps"])


def test_kills_in_conversion_and_in_the_stress_check_lose_nothing(seatrial, trained, base):
    """`test_service.py` kills the cluster in the stage between them."""
    settings = *BRIEF_CHECK, f"serve.allowed_folders=[{trained},{base}]", "stress.rate=4"
    with seatrial.up(*settings):
        id = seatrial.post(trained / "model", "tickets")
        for stage in ("convert", "stress"):
            servers.eventually(lambda stage=stage: seatrial.registry.events(id)[-1].name == stage, 300)
            time.sleep(2)
            seatrial.kill()
            before = seatrial.registry.events(id)
            seatrial("up", f"serve.port={seatrial.port}", *settings)
            assert seatrial.registry.events(id)[: len(before)] == before
        assert (seatrial.settled(id).status, seatrial.registry.get(id).attempts) == ("deployed", 3)
        assert seatrial.ask("tickets").json()["x_submission"] == id
        stored = [str(path.relative_to(seatrial.home)) for path in seatrial.home.glob("artifacts/*/*")]
        assert (stored, len(seatrial.processes("seatrial-model-"))) == ([f"artifacts/{id}/model"], 1)
