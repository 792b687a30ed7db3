"""`seatrial tune` on a real cluster."""

import pytest

from tests.support.command import Seatrial
from train.run.folder import RunFolder

pytestmark = pytest.mark.slow


def test_the_worse_trial_stops_after_a_third_of_its_steps_and_the_better_one_wins(base, tickets, tmp_path):
    seatrial = Seatrial(tmp_path)
    settings = f"model.base={base}", f"data.train={tickets}", f"data.validation={tickets}", "train.batch_size=16"
    try:
        tuned = seatrial("tune", *settings, "train.steps=45", "train.head_lr=1e-7", "train.lr=5e-3,1e-7")
    finally:
        seatrial.kill()
    better, worse = tuned["runs"]
    assert (better["status"], worse["status"], tuned["model"]) == ("finished", "stopped", f"{better['run']}/model")
    assert [len(RunFolder(run["run"]).read_log("metrics.jsonl")) for run in (better, worse)] == [45, 15]
