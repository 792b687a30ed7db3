"""Two real processes over gloo, against one."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from conf.load import load
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from tests.support import tiny, tiny_pipelines
from tests.train.loop.test_training import (
    gradient,
    uneven,  # noqa: F401
)
from train.loop.step import Loop
from train.run.audit import audit
from train.run.folder import RunFolder
from train.run.plan import Plan, prepare_run

pytestmark = pytest.mark.slow

VARIANTS = {
    "ddp": [],
    "ddp-accumulated": ["train.micro_batch_size=1"],  # five rows: one worker's last piece is empty
    "fsdp": ["train.strategy=fsdp"],
    "fsdp-accumulated": ["train.strategy=fsdp", "train.micro_batch_size=1", "train.rematerialize=true"],
}
FSDP, FULL = "train.strategy=fsdp", "model.full=true"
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


def open_loop(out):
    run = RunFolder(str(out))
    return Loop(run, Plan.from_json(run.read_plan()), out / "data", CpuBackend())


def work(rank, root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=2)
    for name in VARIANTS:
        torch.save(gradient(open_loop(root / name)), root / f"{name}-{rank}.pt")
    for name in ("ddp", "fsdp", *OTHERS):
        open_loop(root / name).train({"worker": f"w{rank}"})
        open_loop(root / f"{name}-resumed").train({"worker": f"w{rank}"}, pause_at=2)
        if rank == 0:  # what a kill in the middle of the next checkpoint leaves
            (partial := root / f"{name}-resumed/checkpoints/step-000000003").mkdir()
            (partial / "shard-00001-model-00001-of-00001.safetensors").write_bytes(b"cut short")
        dist.barrier()
        open_loop(root / f"{name}-resumed").train({"worker": f"x{rank}"})
    if rank == 0:  # a checkpoint as earlier releases wrote it under FSDP
        (root / "earlier/checkpoints").mkdir()
        shutil.copy(root / "ddp-resumed/checkpoints/step-000000002.safetensors", root / "earlier/checkpoints")
    dist.barrier()
    open_loop(root / "earlier").train({"worker": f"w{rank}"})
    dist.barrier()  # the first worker is still saving
    os._exit(0)  # FSDP keeps gloo's threads alive, and they can abort an interpreter that is shutting down


@pytest.fixture(scope="module")
def root(start_loop, uneven, tmp_path_factory):  # noqa: F811
    root = tmp_path_factory.mktemp("parallel")
    one = start_loop(root / "one", uneven, "train.batch_size=5")
    torch.save(gradient(one), root / "one.pt")
    for name, overrides in (VARIANTS | {"ddp-resumed": [], "fsdp-resumed": [FSDP], "earlier": [FSDP]}).items():
        shared = [f"model.base={one.base.base}", uneven, "train.batch_size=5", "train.steps=4", "train.workers=2"]
        prepare_run(load("decision", [*shared, *overrides, f"out={root / name}"]))
    (root / "reward.py").write_text("def length(reply, row):\n    return len(reply)\n")
    pictures, prompts = tiny_pipelines.pictures(root / "pictures"), root / "prompts.csv"
    prompts.write_text("prompt\ndark sky\nbright\n")
    chat = [f"model.base={one.base.base}", "chat.cache_mb=8", "data.holdout=0.02"]
    chat += [f"rl.reward={root}/reward.py:length", "rl.group=3", "rl.max_tokens=4", "rl.wave_tokens=8"]
    given = {
        "flow": [f"data.train={pictures}", "image.steps=4"],
        "fusion": [f"data.train={prompts}", f"model.base={root}/flow-one/model", "fusion.full_every=2"],
        "decision": [uneven, f"model.base={tiny.save_encoder(root / 'bert')}"],
    }
    for name, (recipe, settings, spread) in OTHERS.items():
        settings = [*given.get(recipe, chat), *settings, "train.batch_size=5", "train.steps=3"]
        start_loop(root / f"{name}-one", *settings, "fusion.store=false", recipe=recipe).train({"worker": "w"})
        for out in (name, f"{name}-resumed"):
            prepare_run(load(recipe, [*settings, *spread, "train.workers=2", f"out={root / out}"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEATRIAL_HOME", str(root / "home"))
        torch.multiprocessing.spawn(work, (root,), nprocs=2)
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


@pytest.mark.parametrize("name", ["ddp", "fsdp", *OTHERS])
def test_two_workers_resume_exactly_and_save_a_model_that_reloads(root, name):
    straight, resumed = (
        {path.name: path.read_bytes() for path in (root / out / "model").rglob("*.safetensors")}
        for out in (name, f"{name}-resumed")
    )
    assert straight == resumed != {}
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
