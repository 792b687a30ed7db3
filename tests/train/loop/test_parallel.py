"""Two real processes over gloo, against one."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from conf.load import load
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from tests.support import tiny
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
CHAT = [("sft", "fsdp"), ("reward", "fsdp"), ("dpo", "ddp"), ("rl", "ddp")]


def sampled_gradient(loop):
    backward = loop.parallel.backward
    loop.parallel.backward = lambda rows: backward(
        loop.recipe.complete([r | {"position": i} for i, r in enumerate(rows)])
    )
    return gradient(loop)


def open_loop(out):
    run = RunFolder(str(out))
    return Loop(run, Plan.from_json(run.read_plan()), out / "data", CpuBackend())


def work(rank, root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=2)
    for name in VARIANTS:
        torch.save(gradient(open_loop(root / name)), root / f"{name}-{rank}.pt")
    for recipe, strategy in CHAT:
        torch.save(sampled_gradient(open_loop(root / f"{recipe}-{strategy}")), root / f"{recipe}-{strategy}-{rank}.pt")
        open_loop(root / f"{recipe}-{strategy}").train({"worker": f"w{rank}"})
    for name in ("ddp", "fsdp"):
        open_loop(root / name).train({"worker": f"w{rank}"})
        open_loop(root / f"{name}-resumed").train({"worker": f"w{rank}"}, pause_at=2)
        dist.barrier()
        open_loop(root / f"{name}-resumed").train({"worker": f"x{rank}"})
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def root(start_loop, uneven, tmp_path_factory):  # noqa: F811
    root = tmp_path_factory.mktemp("parallel")
    one = start_loop(root / "one", uneven, "train.batch_size=5")
    torch.save(gradient(one), root / "one.pt")
    for name, overrides in (VARIANTS | {f"{name}-resumed": VARIANTS[name] for name in ("ddp", "fsdp")}).items():
        shared = [f"model.base={one.base.base}", uneven, "train.batch_size=5", "train.steps=4", "train.workers=2"]
        prepare_run(load("decision", [*shared, *overrides, f"out={root / name}"]))
    (root / "reward.py").write_text("def length(reply, row):\n    return len(reply)\n")
    chat = [
        f"model.base={one.base.base}",
        "train.batch_size=5",
        "train.steps=2",
        "chat.cache_mb=8",
        "data.holdout=0.02",
    ]
    chat += [f"rl.reward={root}/reward.py:length", "rl.group=3", "rl.max_tokens=4", "rl.wave_tokens=8"]
    for recipe, strategy in CHAT:
        torch.save(sampled_gradient(start_loop(root / recipe, *chat, recipe=recipe)), root / f"{recipe}.pt")
        spread = "train.workers=2", f"train.strategy={strategy}", f"out={root}/{recipe}-{strategy}"
        prepare_run(load(recipe, [*chat, *spread]))
    torch.multiprocessing.spawn(work, (root,), nprocs=2)
    return root


@pytest.mark.parametrize("name", VARIANTS)
def test_two_workers_give_the_gradient_of_one(root, name):
    for rank in range(2):
        assert tiny.relative_error(torch.load(root / f"{name}-{rank}.pt"), torch.load(root / "one.pt")) < 1e-5


@pytest.mark.parametrize(("recipe", "strategy"), CHAT)
def test_two_workers_give_a_chat_recipe_the_gradient_of_one_and_its_model_reloads(root, recipe, strategy):
    found, expected = (torch.load(root / f"{name}.pt") for name in (f"{recipe}-{strategy}-1", recipe))
    assert tiny.relative_error(found, expected) < 1e-5
    assert not audit(RunFolder(str(root / f"{recipe}-{strategy}"))).problems
    assert check_reload(root / f"{recipe}-{strategy}/model", "fp32") < 1e-4


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_two_workers_resume_exactly_and_save_a_model_that_reloads(root, name):
    for file in ("adapter_model.safetensors", "joint_head.safetensors"):
        assert (root / name / "model" / file).read_bytes() == (root / f"{name}-resumed/model" / file).read_bytes()
    assert not audit(RunFolder(str(root / f"{name}-resumed"))).problems
    assert check_reload(root / name / "model", "fp32") < 1e-4
