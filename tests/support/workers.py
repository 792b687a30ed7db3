"""Two workers over gloo, without Ray, and small settings for each recipe that they can share."""

import multiprocessing
import os

import torch
import torch.distributed as dist
import torch.multiprocessing

from modeling.backends.cpu.backend import CpuBackend
from tests.support import tiny, tiny_pipelines
from train.loop.step import Loop
from train.run.folder import RunFolder
from train.run.plan import Plan

FSDP, FULL = "train.strategy=fsdp", "model.full=true"
PRELOADED = [  # once, before the workers are forked
    __name__,
    "pytest",
    "train.recipes.image.fusion",
    "train.recipes.rl.recipe",
    "transformers.models.llama.modeling_llama",
    "diffusers.models.transformers.transformer_wan",
    "diffusers.pipelines.wan.pipeline_wan",
]


def open_loop(out):
    run = RunFolder(str(out))
    return Loop(run, Plan.from_json(run.read_plan()), out / "data", CpuBackend())


def on_two(work, folder, home, threads=1):
    """Calls `work(rank, folder)` in two new processes. If one dies, the other is ended and this raises."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    (folder / "rendezvous").unlink(missing_ok=True)
    torch.multiprocessing.start_processes(_worker, (work, folder, home, threads), nprocs=2, start_method="forkserver")


def _worker(rank, work, folder, home, threads):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "SEATRIAL_HOME": str(home)}
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    work(rank, folder)
    dist.barrier()  # the first worker is still saving
    os._exit(0)  # FSDP keeps gloo's threads alive, and they can abort an interpreter that is shutting down


def train(rank, out):
    open_loop(out).train({"worker": f"w{rank}"})


def recipe_settings(root, base, decisions, teacher):
    """Writes the recipes' inputs into `root`, and returns the settings for each. `teacher` is a `flow` run."""
    (root / "reward.py").write_text("def length(reply, row):\n    return len(reply)\n")
    (root / "prompts.csv").write_text("prompt\ndark sky\nbright\n")
    chat = [f"model.base={base}", "chat.cache_mb=8", "data.holdout=0.02"]
    chat += [f"rl.reward={root}/reward.py:length", "rl.group=3", "rl.max_tokens=4", "rl.wave_tokens=8"]
    return dict.fromkeys(("sft", "reward", "dpo", "rl"), chat) | {
        "flow": [f"data.train={tiny_pipelines.pictures(root / 'pictures')}", "image.steps=4"],
        "fusion": [f"data.train={root}/prompts.csv", f"model.base={teacher}/model", "fusion.full_every=2"],
        "decision": [decisions, f"model.base={tiny.save_encoder(root / 'bert')}"],
    }


def weights(out):
    return {path.name: path.read_bytes() for path in (out / "model").rglob("*.safetensors")}
