"""Two real processes over gloo, against one."""

import contextlib
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException

from conf.load import load
from modeling.export.reload import check_reload
from tests.support import tiny, workers
from tests.support.workers import FSDP, FULL, open_loop
from tests.train.loop.test_training import (
    gradient,
    uneven,  # noqa: F401
)
from train.run.audit import audit
from train.run.folder import RunFolder
from train.run.plan import prepare_run

pytestmark = pytest.mark.slow

VARIANTS = {
    "ddp": [],
    "ddp-accumulated": ["train.micro_batch_size=1"],  # five rows: one worker's last piece is empty
    "fsdp": ["train.strategy=fsdp"],
    "fsdp-accumulated": ["train.strategy=fsdp", "train.micro_batch_size=1", "train.rematerialize=true"],
}
OTHERS = {  # by name: the recipe, its settings, and those of two workers alone
    "sft": ("sft", [], [FSDP]),
    "sft-full": ("sft", [FULL, "train.average=0.9"], [FSDP, "train.rematerialize=true"]),
    "reward": ("reward", [], [FSDP]),
    "dpo": ("dpo", [], []),
    "dpo-lora": ("dpo", [], [FSDP]),
    "dpo-full": ("dpo", [FULL], [FSDP]),
    "rl": ("rl", [], []),
    "rl-lora": ("rl", [], [FSDP]),
    "rl-full": ("rl", [FULL], [FSDP, "train.micro_batch_size=2"]),
    "flow": ("flow", [], [FSDP]),
    "fusion": ("fusion", [], [FSDP]),
    "encoder": ("decision", [], [FSDP]),
}
KILLED, EVERY_STEP = ["ddp", "fsdp", *OTHERS], "train.checkpoint_every=1"


def train_until_killed(rank, out):
    """The first worker gets SIGKILL when it has written half of its file for the third checkpoint."""
    loop = open_loop(out)
    new_file = loop.run.new_file

    @contextlib.contextmanager
    def fatal_file(name):
        with new_file(name) as path:
            yield path
            if rank == 0 and "step-000000003" in name:
                os.truncate(path, path.stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)

    loop.run.new_file = fatal_file
    with contextlib.suppress(RuntimeError):  # of the other worker, which has lost its peer
        loop.train({"worker": f"killed{rank}"})
    signal.pause()


def work(rank, root):
    for name in VARIANTS:
        torch.save(gradient(open_loop(root / name)), root / f"{name}-{rank}.pt")
    for name in (*KILLED, *(f"{name}-resumed" for name in KILLED), "earlier"):
        workers.train(rank, root / name)
        dist.barrier()


@pytest.fixture(scope="module")
def root(start_loop, uneven, tmp_path_factory):  # noqa: F811
    root = tmp_path_factory.mktemp("parallel")
    one = start_loop(root / "one", uneven, "train.batch_size=5")
    torch.save(gradient(one), root / "one.pt")
    resumed = {"ddp-resumed": [EVERY_STEP], "fsdp-resumed": [FSDP, EVERY_STEP], "earlier": [FSDP]}
    for name, overrides in (VARIANTS | resumed).items():
        shared = [f"model.base={one.base.base}", uneven, "train.batch_size=5", "train.steps=4", "train.workers=2"]
        prepare_run(load("decision", [*shared, *overrides, f"out={root / name}"]))
    given = workers.recipe_settings(root, one.base.base, uneven, root / "flow-one")
    for name, (recipe, settings, spread) in OTHERS.items():
        settings = [*given[recipe], *settings, "train.batch_size=5", "train.steps=3"]
        start_loop(root / f"{name}-one", *settings, "fusion.store=false", recipe=recipe).train({"worker": "w"})
        settings += [*spread, "train.workers=2"]
        prepare_run(load(recipe, [*settings, f"out={root / name}"]))
        prepare_run(load(recipe, [*settings, EVERY_STEP, f"out={root / name}-resumed"]))
    for name in KILLED:
        with pytest.raises(ProcessExitedException, match="SIGKILL"):
            workers.on_two(train_until_killed, root / f"{name}-resumed", root / "home")
    (root / "earlier/checkpoints").mkdir()  # a checkpoint as earlier releases wrote it under FSDP
    shutil.copy(root / "ddp-resumed/checkpoints/step-000000002.safetensors", root / "earlier/checkpoints")
    workers.on_two(work, root, root / "home")
    return root


@pytest.mark.parametrize("name", VARIANTS)
def test_two_workers_give_the_gradient_of_one(root, name):
    for rank in range(2):
        assert tiny.relative_error(torch.load(root / f"{name}-{rank}.pt"), torch.load(root / "one.pt")) < 1e-5


@pytest.mark.parametrize("name", OTHERS)
def test_two_workers_have_the_losses_and_gradients_of_one(root, name):
    two, one = (RunFolder(str(root / out)).read_log("metrics.jsonl") for out in (name, f"{name}-one"))
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in two] == pytest.approx([row[key] for row in one], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", KILLED)
def test_a_kill_in_a_checkpoint_changes_no_bit_and_the_model_reloads(root, name):
    assert workers.weights(root / name) == workers.weights(root / f"{name}-resumed") != {}
    assert not list((root / f"{name}-resumed").rglob("*.partial"))
    assert not audit(run := RunFolder(str(root / f"{name}-resumed"))).problems
    assert run.read_log("workers.jsonl")[-1]["resumed_from"] == 2
    assert check_reload(root / name / "model", "fp32") < 1e-4


def test_each_worker_stores_only_its_own_shards(root):
    parts = [path.stat().st_size for path in (root / "dpo-full/checkpoints").glob("*/*.safetensors")]
    [whole] = [path.stat().st_size for path in (root / "dpo-full-one/checkpoints").iterdir()]
    assert [part / whole for part in parts] == pytest.approx([0.5, 0.5], abs=0.05)


def test_a_sharded_run_resumes_from_a_checkpoint_in_one_file(root):
    found, expected = (RunFolder(str(root / out)).read_log("metrics.jsonl")[-1] for out in ("earlier", "fsdp"))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert RunFolder(str(root / "earlier")).read_log("workers.jsonl")[-1]["resumed_from"] == 2
