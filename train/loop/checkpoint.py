"""Checkpoints: one safetensors file each, so that one is either whole or absent."""

import json
import random
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from conf.errors import InputError
from modeling.backends.base import Backend
from train import distributed
from train.run.folder import CHECKPOINTS, RunFolder

KEPT = 2


class RandomState(TypedDict):
    python: Any  # as the two libraries give them
    numpy: Any
    cpu: list[int]
    cuda: list[int] | None


@dataclass
class State:
    """Holds all that changes during training."""

    parameters: dict[str, nn.Parameter]  # the trainable ones
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    step: int = 0
    position: int = 0  # in the chain of shuffled epochs
    before: dict[str, float] | None = None  # the untrained model's figures


def trainable_parameters(recipe: nn.Module) -> dict[str, nn.Parameter]:
    """Returns them under their names in a checkpoint. Format 1 calls an image model's transformer "stock"."""
    named = recipe.named_parameters()
    return {name.replace("model.hf_model.", "model.stock."): p for name, p in named if p.requires_grad}


def save(run: RunFolder, state: State, backend: Backend) -> None:
    tensors = {}
    for name, parameter in state.parameters.items():
        tensors[f"parameter/{name}"] = distributed.whole(parameter).cpu()
        for key, value in state.optimizer.state[parameter].items():
            tensors[f"optimizer/{name}/{key}"] = distributed.whole(value).cpu()
    progress = {
        "step": state.step,
        "position": state.position,
        "before": state.before,
        "scheduler": state.scheduler.state_dict(),
        "random": distributed.gather(_random_state(backend)),
    }
    if distributed.rank() == 0:
        with run.new_file(f"{CHECKPOINTS}/step-{state.step:09}.safetensors") as path:
            save_file(tensors, path, {"progress": json.dumps(progress)})
        for name in _names(run)[:-KEPT]:
            (run / CHECKPOINTS / name).unlink()


def restore(run: RunFolder, state: State, backend: Backend) -> None:
    """Brings `state` to the latest checkpoint, if there is one."""
    if not (names := distributed.gather(_names(run))[0]):
        return
    with run.local(f"{CHECKPOINTS}/{names[-1]}") as path:
        try:
            with safe_open(path, "pt") as file:
                progress = json.loads(file.metadata()["progress"])
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            where = run / CHECKPOINTS / names[-1]
            raise InputError(f"{where} is damaged ({error}): delete it to resume from an earlier step.") from None
    with torch.no_grad():
        for name, parameter in state.parameters.items():
            parameter.copy_(distributed.shard_like(tensors[f"parameter/{name}"], parameter))
    for key, value in tensors.items():
        if key.startswith("optimizer/"):
            _, name, field = key.split("/")
            parameter = state.parameters[name]
            moved = distributed.shard_like(value, parameter) if value.dim() else value.to(parameter.device)
            state.optimizer.state[parameter][field] = moved
    state.scheduler.load_state_dict(progress["scheduler"])
    for group, rate in zip(state.optimizer.param_groups, state.scheduler.get_last_lr(), strict=True):
        group["lr"] = rate
    state.step, state.position, state.before = progress["step"], progress["position"], progress["before"]
    _set_random_state(progress["random"][distributed.rank()], backend)


def _names(run: RunFolder) -> list[str]:
    return sorted(path.name for path in (run / CHECKPOINTS).glob("step-*.safetensors"))


def _random_state(backend: Backend) -> RandomState:
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [name, np.asarray(keys).tolist(), *rest],
        "cpu": torch.get_rng_state().tolist(),
        "cuda": backend.random_state(),
    }


def _set_random_state(stored: RandomState, backend: Backend) -> None:
    version, keys, gaussian = stored["python"]
    random.setstate((version, tuple(keys), gaussian))
    np.random.set_state(tuple(stored["numpy"]))
    torch.set_rng_state(torch.tensor(stored["cpu"], dtype=torch.uint8))
    if stored["cuda"]:
        backend.set_random_state(stored["cuda"])
