"""What an earlier release stored opens whole."""

import contextlib
import json
import sqlite3
import tarfile
from pathlib import Path

import numpy as np
import pytest

from conf.errors import InputError
from conf.load import load
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.folder.source import open_source
from modeling.kinds.lookup import load_model, uncached
from registry.preferences import Preferences
from registry.store import Registry
from registry.submission import Status
from tests.support.gateway import Gateway
from train.loop.step import Loop
from train.run.audit import audit
from train.run.folder import RunFolder
from train.run.plan import Plan, prepare_run


@pytest.fixture(autouse=True, params=["format-1", "format-2", "format-3"])
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("stored") / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


def test_a_registry_keeps_its_submissions_events_and_votes(tmp_path):
    live, retired = (registry := Registry(f"sqlite:///{tmp_path}/registry.db")).find()
    assert (live.status, live.settings.slo.p95_ms, retired.reason) == ("deployed", 750, "Too slow.")
    assert registry.events(retired.id)[-1].figures == {"requests": 60}
    assert registry.tallies() == {"bot": {(live.id, retired.id): 1}}
    assert "Reply a" in str(json.loads(next(Preferences(registry.engine).lines("bot")))["chosen"])


@pytest.mark.parametrize("folder", ["joint/model", "sft/model", "fp4"])
def test_a_model_folder_gives_the_outputs_that_it_recorded(folder):
    assert check_reload(Path(folder), "fp32") < 1e-4


@pytest.mark.parametrize("unpacked", ["format-1-fusion", "format-3-fusion"], indirect=True)
def test_a_stored_predictor_draws_what_it_drew():
    assert check_reload(Path("predictor"), "fp32") < 1e-4


def test_a_stored_decision_model_knows_its_questions_and_answers_them_as_it_did():
    [example, *_] = (source := open_source("joint")).manifest.examples
    model = load_model(source, "decision", uncached("fp32"))
    found = model.outputs([model.encode({"state": example["input"]["state"]})])
    assert np.concatenate(found) == pytest.approx(np.concatenate(example["output"]), abs=1e-4)


@pytest.mark.parametrize("unpacked", ["format-3"], indirect=True)
def test_a_stored_model_marks_what_it_marked():
    request, expected = json.loads(Path("marking.json").read_text()).values()
    [reply] = (model := load_model(open_source("marking"), "decision", uncached("fp32"))).run([model.encode(request)])
    assert reply.x_novelty == pytest.approx(expected["x_novelty"], abs=1e-3)
    assert [a["x_needs_review"] for a in reply.answers.values()] == [
        a["x_needs_review"] for a in expected["answers"].values()
    ]


def test_a_finished_run_passes_its_audit_and_a_paused_one_goes_on():
    run = RunFolder("paused")
    Loop(run, Plan.from_json(run.read_plan()), Path("paused/data"), CpuBackend()).train({"worker": "x"})
    assert run.read_log("workers.jsonl")[-1]["resumed_from"] == 1
    assert audit(run).problems == audit(RunFolder("joint")).problems == []


def test_a_registry_keeps_its_flags_and_rollouts_and_its_submissions_serve(tmp_path, monkeypatch, unpacked):
    if unpacked == "format-1":
        with contextlib.closing(sqlite3.connect("registry.db")) as connection, connection:
            connection.execute("UPDATE submissions SET flag = 'Spared.', ramp = 0.25 WHERE status = 'deployed'")
    monkeypatch.setenv("SEATRIAL_HOME", str(tmp_path))
    with Gateway(Path("fp4")).serving() as gateway:
        [live] = gateway.registry.find([Status.DEPLOYED])
        assert (live.flags, live.ramp, live.ramped_at) == (
            {"checks": "Spared."},
            0.25,
            pytest.approx(live.changed_at, abs=1),
        )
        body = {"model": "bot", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert gateway.http.post("/v1/chat/completions", json=body).json()["x_submission"] == live.id
        assert bool(gateway.registry.unsent_events(1)) == (unpacked != "format-1")


def test_the_same_command_finds_its_run_again_and_keeps_its_split(unpacked):
    first = Plan.from_json((run := RunFolder("paused")).read_plan())
    held = first.splits(Path("paused/data"))["validation"].column("line").tolist()
    stored = run.read_plan()  # the archive's paths are relative, and a real run's are not
    run.write("run.json", stored | {"settings": stored["settings"] | {"model.base": str(Path("base").absolute())}})
    settings = "model.base=base", "data.train=tickets.jsonl", "model.head=readout", "model.lora_rank=2"
    again = Plan.from_json(
        prepare_run(load("decision", [*settings, "train.steps=2", "train.batch_size=4", "out=paused"])).read_plan()
    )
    assert f"format-{again.format_version}" == unpacked
    assert again.splits(Path("paused/data"))["validation"].column("line").tolist() == held
    if unpacked == "format-1":  # the rule of that release, on its twelve rows
        assert held == [1 + np.random.default_rng([0, 0]).permutation(12)[0]]


def test_a_run_from_a_newer_release_is_refused_by_name():
    (run := RunFolder("joint")).write("run.json", run.read_plan() | {"format_version": 99})
    with pytest.raises(InputError, match="format_version 99: upgrade"):
        run.read_plan()
