"""Kills at many moments, on real clusters."""

import json
import os
import random
import signal
import time

import pytest
import torch

from conf.load import load
from modeling.backends import machine
from tests.support import servers
from tests.support.command import BRIEF_CHECK, Seatrial
from tests.train.loop.test_parallel import open_loop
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


def train_unbroken(rank, out):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, machine.cores() // 2))  # as each of two workers does
    torch.distributed.init_process_group("gloo", f"file://{out}/rendezvous", rank=rank, world_size=2)
    open_loop(out).train({"worker": f"w{rank}"})
    torch.distributed.destroy_process_group()


def test_a_killed_worker_a_killed_command_and_ctrl_c_change_no_bit_and_leave_no_process(seatrial, training, tmp_path):
    settings = *training, "train.steps=120", "train.workers=2", "train.checkpoint_every=7"
    run, moments = tmp_path / "broken", random.Random(0)

    def wait_for(step):
        servers.eventually(lambda: steps_made(run) >= step, 300)
        time.sleep(moments.random() / 10)

    command = seatrial.start("train", *settings, f"out={run}")
    wait_for(10)
    pid = json.loads(moments.choice((run / "workers.jsonl").read_text().splitlines()))["pid"]
    next(process for process in seatrial.processes() if process.pid == pid).kill()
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

    prepare_run(load("decision", [*settings, f"out={tmp_path}/unbroken"]))
    torch.multiprocessing.spawn(train_unbroken, (tmp_path / "unbroken",), nprocs=2)
    for name in ("adapter_model.safetensors", "joint_head.safetensors"):
        assert (run / "model" / name).read_bytes() == (tmp_path / "unbroken/model" / name).read_bytes()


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
