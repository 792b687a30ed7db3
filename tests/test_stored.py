"""What an earlier release stored opens whole."""

import json
import tarfile
from pathlib import Path

import pytest

from conf.errors import InputError
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from registry.preferences import Preferences
from registry.store import Registry
from train.loop.step import Loop
from train.run.audit import audit
from train.run.folder import RunFolder
from train.run.plan import Plan


@pytest.fixture(autouse=True, params=["format-1"])
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("stored") / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_a_registry_keeps_its_submissions_events_and_votes(tmp_path):
    live, retired = (registry := Registry(f"sqlite:///{tmp_path}/registry.db")).find()
    assert (live.status, live.settings.slo.p95_ms, retired.reason) == ("deployed", 750, "Too slow.")
    assert registry.events(retired.id)[-1].figures == {"requests": 60}
    assert registry.tallies() == {"bot": {(live.id, retired.id): 1}}
    assert "Reply a" in str(json.loads(next(Preferences(registry.engine).lines("bot")))["chosen"])


@pytest.mark.parametrize("folder", ["joint/model", "sft/model", "fp4"])
def test_a_model_folder_gives_the_outputs_that_it_recorded(folder):
    assert check_reload(Path(folder), "fp32") < 1e-4


def test_a_finished_run_passes_its_audit_and_a_paused_one_goes_on():
    run = RunFolder("paused")
    Loop(run, Plan.from_json(run.read_plan()), Path("paused/data"), CpuBackend()).train({"worker": "x"})
    assert run.read_log("workers.jsonl")[-1]["resumed_from"] == 1
    assert audit(run).problems == audit(RunFolder("joint")).problems == []


def test_a_run_from_a_newer_release_is_refused_by_name():
    (run := RunFolder("joint")).write("run.json", run.read_plan() | {"format_version": 99})
    with pytest.raises(InputError, match="format_version 99: upgrade"):
        run.read_plan()
