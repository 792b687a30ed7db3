import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from conf.errors import CheckError, InputError
from conf.load import restore
from conf.schema import TrainSettings
from modeling.export.reload import check_reload
from tests.support import tiny
from train import distributed
from train.recipes.decision import quality
from train.recipes.decision.recipe import decision_loss
from train.recipes.schedule import Schedule
from train.run.audit import audit, examine
from train.run.folder import RunFolder

WORKER = {"worker": "w"}


def gradient(loop, rows=5):
    """Of the first rows, from an adapter that is no longer zero."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in loop.state.parameters.values():
            parameter.copy_(distributed.shard_like(0.05 * torch.randn(parameter.shape), parameter))
    loop.parallel.backward(loop.rows["train"].read(range(rows)))
    return torch.cat([distributed.whole(parameter.grad).flatten() for parameter in loop.state.parameters.values()])


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Rows of one, two and three labelled questions: a mean of means would weigh them wrongly."""
    rows = [row | {"labels": dict(list(row["labels"].items())[: 1 + i % 3])} for i, row in enumerate(tiny.TICKETS[:12])]
    return f"data.train={tiny.write_rows(tmp_path_factory.mktemp('uneven') / 'rows.jsonl', rows)}"


def test_the_loss_matches_a_case_worked_by_hand():
    logits = torch.tensor([[math.log(3), 0.0, -math.inf]], requires_grad=True)
    loss = decision_loss(logits, torch.tensor([[1.0, 0.0, 0.0]]), smoothing=0.1, brier_weight=2.0)
    assert loss.item() == pytest.approx(-0.95 * math.log(0.75) - 0.05 * math.log(0.25) + 2 * 2 * 0.25**2)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_metrics_match_a_case_worked_by_hand():
    cases = [(1, 0.9), (1, 0.3), (0, 0.9), (0, 0.1)]
    rows = [quality.Prediction("q", ("true", "false"), np.array([t, 1 - t]), np.array([p, 1 - p])) for t, p in cases]
    assert quality.metrics(rows) == pytest.approx(
        {
            "accuracy": 0.5,
            "baseline": 0.5,
            "nll": -math.log(0.9 * 0.3 * 0.1 * 0.9) / 4,
            "brier": 2 * (0.01 + 0.49 + 0.81 + 0.01) / 4,
            "ece": (3 * (0.9 - 2 / 3) + 0.7) / 4,
            "micro_f1": 0.5,
            "answers": 4,
        }
    )


def test_the_temperature_undoes_overconfidence():
    sharp = np.array([0.75, 0.25]) ** 3 / (0.75**3 + 0.25**3)
    rows = [quality.Prediction("q", ("a", "b"), np.eye(2)[truth], sharp) for truth in (0, 0, 0, 1)]
    assert quality.fit_temperature(rows) == pytest.approx(3, rel=1e-3)


def test_a_schedule_waits_rises_and_falls_to_zero():
    schedule = Schedule(1e-5, steps=2000, warmup=100, delay=100)
    assert [schedule(step) for step in (99, 100, 199, 1100, 2000)] == pytest.approx([0, 1e-7, 1e-5, 5e-6, 0], abs=1e-12)


def test_training_learns_and_reports_before_and_after(trained):
    run = RunFolder(str(trained))
    metrics, rows = run.read("result.json")["metrics"], run.read_log("metrics.jsonl")
    assert metrics["accuracy"] > 0.75 > 0.55 > metrics["before"]["accuracy"]
    assert metrics["nll"] <= metrics["validation_uncalibrated"]["nll"]
    assert [row["global_step"] for row in rows] == list(range(1, 151))
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    assert not audit(run).problems


@pytest.mark.parametrize("head", ["joint", "readout"])
@pytest.mark.parametrize("change", ["train.micro_batch_size=2", "train.rematerialize=true", "train.schedule=plain"])
def test_how_a_batch_is_computed_does_not_change_its_gradient(start_loop, uneven, tmp_path, head, change):
    common = uneven, f"model.head={head}"
    changed = start_loop(tmp_path / "changed", *common, change)
    assert tiny.relative_error(gradient(changed), gradient(start_loop(tmp_path / "whole", *common))) < 1e-5
    assert changed.parallel.rematerialized == ("rematerialize" in change)


def test_autocast_gives_nearly_the_fp32_gradient(start_loop, tmp_path):
    error = tiny.relative_error(
        gradient(start_loop(tmp_path / "a", "train.precision=bf16")), gradient(start_loop(tmp_path / "b"))
    )
    assert 1e-4 < error < 0.05


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "gemma3_text", "gpt2", "gpt_neox"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_families_other_than_llama_train_and_reload(start_loop, tmp_path, family):
    base = tiny.save(tmp_path / "base", family)
    loop = start_loop(tmp_path / "run", f"model.base={base}", "train.steps=2", "train.rematerialize=true")
    loop.train(WORKER)
    assert not audit(loop.run).problems
    assert check_reload(tmp_path / "run/model", "fp32") < 1e-4


@pytest.mark.parametrize("stop", [6, 8])  # 36 rows in batches of 6: the end of an epoch, and its middle
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(start_loop, tmp_path, stop):
    settings = "train.steps=10", "model.lora_dropout=0.2"
    start_loop(tmp_path / "whole", *settings).train(WORKER)
    start_loop(tmp_path / "broken", *settings).train(WORKER, pause_at=stop)
    start_loop(tmp_path / "broken", *settings).train({"worker": "second"})
    for name in ("adapter_model.safetensors", "joint_head.safetensors"):
        torch.testing.assert_close(
            *(load_file(tmp_path / r / "model" / name) for r in ("whole", "broken")), rtol=0, atol=0
        )


def test_changed_settings_or_data_are_refused_by_name(start_loop, tmp_path):
    start_loop(tmp_path / "run")
    start_loop(tmp_path / "run", "train.checkpoint_every=2", "slo.p95_ms=5")
    with pytest.raises(InputError, match="train.seed was 0 and is now 4"):
        start_loop(tmp_path / "run", "train.seed=4")
    with pytest.raises(InputError, match="data.train was rows"):
        start_loop(tmp_path / "run", f"data.train={tiny.write_rows(tmp_path / 'other.jsonl', tiny.TICKETS[1:41])}")
    (tmp_path / "mine/model").mkdir(parents=True)
    with pytest.raises(InputError, match="would overwrite"):
        start_loop(tmp_path / "mine")


def test_a_gradient_that_is_not_finite_stops_the_run_before_the_update(start_loop, tmp_path):
    loop = start_loop(tmp_path / "run")
    loop.recipe.model.head.query.bias.data[0] = math.nan
    with pytest.raises(CheckError, match="step 1 is not finite"):
        loop.train(WORKER)
    assert loop.run.read_log("receipts.jsonl") == []


def test_a_run_that_learns_nothing_or_moves_a_frozen_weight_fails_its_audit(start_loop, tmp_path):
    idle = start_loop(tmp_path / "idle", "train.lr=0", "train.head_lr=0")
    idle.train(WORKER)
    assert "Nothing was learned" in audit(idle.run).problems[0]

    leaky = start_loop(tmp_path / "leaky")
    words = leaky.recipe.model.backbone.decoder.layers[0].mlp.up_proj.base_layer.words
    leaky.state.optimizer.register_step_post_hook(lambda *_: words[0, 0].add_(1))
    leaky.train(WORKER)
    assert "frozen parameter changed" in audit(leaky.run).problems[0]


@pytest.fixture(scope="module")
def crashed(start_loop, tmp_path_factory):
    """A run that died after step 5, while writing, with its last checkpoint at step 3."""
    out, settings = tmp_path_factory.mktemp("crashed") / "run", ("train.steps=8", "train.checkpoint_every=3")
    start_loop(out, *settings).train(WORKER, pause_at=5)
    (out / "checkpoints/step-000000005.safetensors").unlink()
    with (out / "receipts.jsonl").open("a") as file:
        file.write('{"global_step": 6, "att')
    start_loop(out, *settings).train({"worker": "second"})
    return RunFolder(str(out))


def test_steps_redone_after_a_crash_are_recognised(crashed):
    found = audit(crashed)
    assert (found.problems, found.attempts, found.redone_steps) == ([], 2, [4, 5])
    assert [row["global_step"] for row in crashed.read_log("metrics.jsonl")] == list(range(1, 9))


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda receipts: receipts.pop(1), "Step 2 is missing"),
        (lambda receipts: receipts.pop(5), "Step 4 is missing"),
        (lambda receipts: receipts.pop(), "Step 8 is missing"),
        (lambda receipts: receipts.append(receipts[8]), "Step 7 is doubled"),
        (lambda receipts: receipts.append(receipts[9] | {"global_step": 9, "scheduler_step": 9}), "Step 9 is outside"),
        (lambda receipts: receipts[2].update(worker="second"), "Step 3: worker second is not"),
        (lambda receipts: receipts[2].update(schedule="plain"), "Step 3: rank 0 records schedule=plain"),
        (lambda receipts: receipts[2].update(samples=5), "Step 3: rank 0 records samples=5"),
        (lambda receipts: receipts[2].update(scheduler_step=2), "Step 3: rank 0 records scheduler_step=2"),
        (lambda receipts: receipts[2].update(rematerialize=True), "Step 3: rank 0 records rematerialize=True"),
        (lambda receipts: receipts[2].update(grad_norm=math.nan), "Step 3: rank 0 records the gradient norm nan"),
        (lambda receipts: receipts[2].pop("rank"), "(step 3) has no rank"),
        (lambda receipts: [receipt.update(grad_norm=0) for receipt in receipts], "Nothing was learned"),
    ],
)
def test_each_kind_of_tampering_fails_the_audit(crashed, tamper, message):
    receipts = copy.deepcopy(crashed.read_log("receipts.jsonl"))
    tamper(receipts)
    settings = restore(crashed.read_plan()["settings"]).train
    assert (
        message
        in examine(settings, crashed.read_log("workers.jsonl"), receipts, crashed.read("result.json")).problems[0]
    )


@given(st.integers(1, 300), st.floats(0, 1), st.floats(0, 1))
def test_any_schedule_rises_then_falls_between_zero_and_its_peak(steps, warmup, delay):
    schedule = Schedule.of_body(TrainSettings(steps=steps, lr=1.0, warmup=warmup, delay=delay))
    rates, top = [schedule(step) for step in range(steps + 1)], schedule.delay + schedule.warmup
    assert all(0 <= rate <= 1 for rate in rates)
    assert not any(rates[: schedule.delay])
    assert rates[:top] + rates[top:] == sorted(rates[:top]) + sorted(rates[top:], reverse=True)
    assert rates[-1] == 0 or top >= steps
