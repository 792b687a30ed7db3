import statistics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from conf.schema import TrainSettings
from tests.support import tiny
from train.loop.selection import Selection
from train.run.audit import audit
from train.run.folder import RunFolder

WORKER = {"worker": "w"}


def head(run):
    return load_file(run / "model/joint_head.safetensors")["query.weight"]


def test_the_average_is_the_moving_mean_of_the_weights(start_loop, tmp_path):
    plain, seen = start_loop(tmp_path / "plain", "train.steps=6"), []
    for _ in range(6):
        plain.step()
        seen.append(plain.recipe.model.head.query.weight.detach().clone())
    start_loop(tmp_path / "averaged", "train.steps=6", "train.average=0.5").train(WORKER)
    expected = sum(seen[:3]) / 3
    for weight in seen[3:]:
        expected = (2 * expected + weight) / 3
    assert torch.allclose(head(tmp_path / "averaged"), expected, atol=1e-7)


@pytest.mark.parametrize("average", [0, 0.05])
def test_a_run_that_gets_worse_stops_and_keeps_its_best_epoch_even_across_a_pause(start_loop, tmp_path, average):
    rows = tiny.TICKETS[:12]
    others = [row | {"labels": other["labels"]} for row, other in zip(rows, rows[::-1], strict=True)]
    files = [
        f"data.{split}={tiny.write_rows(tmp_path / f'{split}.jsonl', x)}"
        for split, x in (("train", rows), ("validation", others))
    ]
    settings = *files, "train.steps=60", "train.lr=1e-2", "train.patience=2", f"train.average={average}"
    start_loop(tmp_path / "straight", *settings).train(WORKER)
    run = RunFolder(str(tmp_path / "straight"))
    costs = {
        row["global_step"]: row["validation_brier"]
        for row in run.read_log("metrics.jsonl")
        if "validation_brier" in row
    }
    result, best = run.read("result.json"), min(costs, key=costs.get)
    assert result["length"] == {"kept_step": best, "steps": best + 4} != {"kept_step": 56, "steps": 60}
    assert result["metrics"]["validation_uncalibrated"]["brier"] == costs[best]
    assert audit(run).problems == []

    start_loop(tmp_path / "paused", *settings).train(WORKER, pause_at=best + 3)
    start_loop(tmp_path / "paused", *settings).train(WORKER)
    assert torch.equal(head(tmp_path / "paused"), head(tmp_path / "straight"))


def kept_epoch(*epochs, starts_well=False, planned=None):
    """Judges an epoch of one step for each list of costs by row, and returns the epoch whose weights are left."""
    weight = torch.nn.Parameter(torch.zeros(1))
    settings = TrainSettings(steps=planned or len(epochs), batch_size=1, patience=2)
    selection = Selection({"weight": weight}, settings, 1, starts_well)
    for step, costs in enumerate(epochs, 1):
        weight.data.fill_(step)
        selection.judge(step, list(costs), statistics.fmean)
    assert selection.choose(len(epochs)) == weight.item()
    return weight.item()


def test_the_last_weights_stay_unless_an_earlier_epoch_is_better_beyond_noise():
    random = np.random.default_rng(1)
    best, noise = random.exponential(1, 400), random.normal(0, 0.2, 400)
    noise -= noise.mean()
    error = noise.std(ddof=1) / 20  # of the paired difference; the rows themselves differ five times as much
    assert kept_epoch(best + 1, best, best + noise + 0.5 * error) == 3
    assert kept_epoch(best + 1, best, best + noise + 2 * error) == 2
    assert kept_epoch(best, best + noise + 0.5 * error, best + 1) == 1
    assert kept_epoch([1.0], [1.001]) == 1  # one row says nothing of the noise

    close = best, best + noise + 0.5 * error, best + noise + 0.5 * error
    assert kept_epoch(*close, planned=9) == 1  # it stopped early
    assert kept_epoch(*close, starts_well=True) == 1
