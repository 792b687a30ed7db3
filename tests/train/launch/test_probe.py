"""The probe's own logic, with the loop in this process. `make drills` runs it on Ray Train."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from apps.commands import training
from conf.load import load
from tests.support.workers import open_loop


@pytest.fixture
def probe(base, tickets, monkeypatch):
    def fit(run, placer, pause_at=None):
        open_loop(Path(run.location)).train({"worker": "w"}, pause_at)

    for module in ("probe", "trainer"):
        monkeypatch.setattr(f"train.launch.{module}.fit", fit)
    monkeypatch.setattr("train.launch.trainer._in_fresh_process", lambda work, gpus: work())
    monkeypatch.setattr("apps.cluster.connection.connected", contextlib.nullcontext)
    monkeypatch.setattr(training, "placer_for", lambda _: SimpleNamespace(device_bytes=lambda: None))
    settings = f"model.base={base}", f"data.train={tickets}", "train.batch_size=6", "model.lora_dropout=0.1"
    return lambda *overrides: training.probe(load("decision", [*settings, *overrides]))


def test_the_probe_trains_the_head_then_everything_and_resumes_exactly(probe):
    report = probe().data
    assert (report["status"], list(report["phases"]), report["resume_difference"]) == ("passed", ["head", "lora"], 0)
    assert "grad_abs_sum_lora" not in report["phases"]["head"]["steps"][0]
    assert 0 < report["estimate"]["seconds"] <= report["estimate"]["seconds_at_most"]


def test_the_probe_fails_when_a_group_does_not_move(probe):
    result = probe("train.lr=0")
    assert (result.exit_status, "'lora' are as they began" in result.data["error"]) == (1, True)
