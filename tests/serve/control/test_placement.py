"""Shares of a GPU: their arithmetic, and a real cluster that is told it has one."""

import logging
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from conf.load import load
from modeling.backends.placement import GIB, Footprint, Need, NoRoomError
from modeling.folder.source import open_source
from modeling.kinds.lookup import kind_named
from registry.stores import Stores
from serve.control import pipeline, placement
from serve.control.fleet import Fleet, Service
from tests.support import tiny
from tests.support.command import BRIEF_CHECK, Seatrial
from train.launch import sizing
from train.run.plan import prepare_run

FOUR_B = Footprint(8 * GIB, token_bytes=150_000, layer_bytes=180_000, layers=36)


def test_a_footprint_is_read_from_the_files_and_the_config(base):
    footprint = kind_named("chat").footprint(open_source(base))
    assert footprint.weight_bytes == (base / "model.safetensors").stat().st_size
    assert footprint.token_bytes == 2 * (2 * 2 * 2 * 16 + 64)  # BF16: layers, k and v, heads, their size; the state


def test_shares_follow_the_model_and_the_device_unless_they_are_set():
    def share(gib, *overrides, cache_mb=None):
        return FOUR_B.replicas("it", load(None, overrides), cache_mb, gib * GIB).share_of(gib * GIB)

    assert (share(80), share(24), share(80, cache_mb=0), share(80, "serve.gpus=0.5")) == (0.25, 0.56, 0.13, 0.5)
    assert share(8) > 1


def test_training_fits_beside_two_replicas_and_workers_never_share_a_gpu():
    settings, device = load(None), 80 * GIB
    tokens = FOUR_B.step_tokens(settings, device)
    assert 4000 < tokens < FOUR_B.step_tokens(load(None, ["train.rematerialize=true"]), device)
    assert FOUR_B.training(settings, tokens).share_of(device) <= 0.5
    assert FOUR_B.training(load(None, ["train.workers=2"]), 1).share_of(device) > 0.5


@pytest.mark.parametrize(("overrides", "grows"), [((), True), (("train.batch_size=9",), False)])
def test_an_open_batch_size_grows_on_a_gpu_and_the_same_command_still_resumes(base, tmp_path, overrides, grows):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.TICKETS)
    settings = load(None, [f"model.base={base}", f"data.train={data}", "train.epochs=40", *overrides])
    before = (run := prepare_run(settings)).read_plan()["settings"]["train.batch_size"]
    plan, _ = sizing.reserve_workers(run, SimpleNamespace(device_bytes=lambda: 80 * GIB, reserve=lambda need: 0.1))
    seen = 40 * len(plan.splits(Path(run.location) / "data")["train"])
    batch_size = seen // 200 if grows else before  # a run keeps at least 200 steps
    assert (plan.settings.train.batch_size, plan.steps) == (batch_size, math.ceil(seen / batch_size))
    again = prepare_run(settings)
    assert (again.location, again.read_plan()["settings"]["train.steps"]) == (run.location, plan.steps)


@pytest.mark.parametrize("arrives", [True, False])
def test_a_cluster_that_can_grow_is_waited_for_within_a_limit(monkeypatch, caplog, arrives):
    waits, removed = [], []
    group = SimpleNamespace(wait=lambda seconds: waits.append(seconds) or (arrives and len(waits) == 2))
    monkeypatch.setattr(placement, "placement_group", lambda bundles: group)
    monkeypatch.setattr(placement, "remove_placement_group", removed.append)
    monkeypatch.setattr(placement.ray, "cluster_resources", lambda: {"GPU": 1})
    monkeypatch.setattr(placement.ray_api, "most_gpus", lambda: 4)
    monkeypatch.setattr(placement.GpuPlacer, "device_bytes", lambda _: 10 * GIB)
    monkeypatch.setattr(placement.GpuPlacer, "_holders", lambda _: {"a-1": 0.7, "": 0.2})
    monkeypatch.setattr(logging.getLogger("seatrial"), "propagate", True)
    placer, need = placement.GpuPlacer(None, 77), Need("training", 3 * GIB)
    if arrives:
        assert placer.reserve(need) == 0.3
    else:
        with pytest.raises(NoRoomError, match=r"a-1 \(0.70\), training or other jobs \(0.20\).*start_timeout_s=77"):
            placer.reserve(need)
    assert (waits, removed) == ([placement.SETTLE_S, 77], [group])
    assert "Waiting for the cluster to add a GPU for training" in caplog.text


def test_a_model_that_loses_its_room_while_it_is_converted_waits_for_a_redeploy(base, monkeypatch):
    def no_room(*_):
        raise NoRoomError("There is no room.")

    monkeypatch.setattr("serve.control.hosting.Hosting.ensure", no_room)
    fleet = Fleet(Stores.from_environment(), Service("", {}))
    id = fleet.registry.create(str(base), "m", "bf16", load(None)).id
    fleet.registry.update(id, artifact_hash="stored")
    submission = pipeline.finish(fleet, id)
    assert (submission.status, submission.reason) == (
        "inactive",
        f"There is no room. Then run `seatrial redeploy {id}`.",
    )


@pytest.mark.slow
@pytest.mark.extended
def test_work_shares_a_declared_gpu_while_it_fits_and_is_refused_by_name_when_it_does_not(tmp_path, base, tickets):
    training = f"model.base={base}", f"data.train={tickets}", "train.steps=2"
    with Seatrial(tmp_path, RAY_OVERRIDE_RESOURCES='{"GPU": 1}').up("watch.period_s=null") as seatrial:
        first = seatrial("submit", base, "kind=decision", "name=first", *BRIEF_CHECK)
        assert 0 < first["gpus"] < 0.3
        assert first["shortcuts"]["native stack"] == "on"
        model = seatrial("train", *training)["model"]

        too_large = seatrial("submit", model, "name=second", "serve.gpus=1", *BRIEF_CHECK, status=1)
        assert (too_large["status"], too_large["artifact_hash"]) == ("failed", None)
        assert f"held by {first['id']} ({first['gpus']:.2f})" in too_large["reason"]
        assert (
            f"seatrial deactivate {first['id']}"
            in seatrial("train", *training, "name=b", "train.gpus=1", status=1)["error"]
        )
