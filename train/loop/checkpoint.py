"""Checkpoints, each of which is either whole or absent.

Whole weights go into one safetensors file. Of sharded weights each worker writes its own part into a folder, through
`torch.distributed.checkpoint`, and the folder counts once it has its progress file.
"""

import json
import random
import shutil
import tempfile
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from conf.errors import InputError
from modeling.backends.base import Backend
from train import distributed
from train.loop.selection import Selection, Standing
from train.run.folder import CHECKPOINTS, RunFolder

KEPT = 2
PROGRESS = "progress.json"

Progress = dict[str, Any]  # as JSON holds it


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
    selection: Selection
    fitted: dict[str, Tensor]  # before the first step
    step: int = 0
    position: int = 0  # in the chain of shuffled epochs
    before: dict[str, float] | None = None  # the untrained model's figures


def trainable_parameters(recipe: nn.Module) -> dict[str, nn.Parameter]:
    """Returns them under their names in a checkpoint. Format 1 calls an image model's transformer "stock"."""
    named = recipe.named_parameters()
    return {name.replace("model.hf_model.", "model.stock."): p for name, p in named if p.requires_grad}


def _tensors(state: State) -> dict[str, Tensor]:
    groups = state.selection.copies | {"fitted": state.fitted}
    tensors = {f"{name}/{key}": x for name, group in groups.items() for key, x in group.items()}
    for name, parameter in state.parameters.items():
        tensors[f"parameter/{name}"] = parameter.detach()
        tensors |= {f"optimizer/{name}/{key}": value for key, value in state.optimizer.state[parameter].items()}
    return tensors


def save(run: RunFolder, state: State, backend: Backend, sharded: bool) -> None:
    name, tensors = f"{CHECKPOINTS}/step-{state.step:09}", _tensors(state)
    progress = {
        "step": state.step,
        "position": state.position,
        "before": state.before,
        "scheduler": state.scheduler.state_dict(),
        "standing": asdict(state.selection.standing),
        "random": distributed.gather(_random_state(backend)),
    }
    if sharded:
        counters = {key: tensors.pop(key).item() for key in list(tensors) if not tensors[key].dim()}
        _save_shards(run, name, tensors)
        if distributed.rank() == 0:
            run.write(f"{name}/{PROGRESS}", progress | {"counters": counters, "tensors": list(tensors)})
    elif distributed.rank() == 0:
        with run.new_file(f"{name}.safetensors") as path:
            save_file(
                {key: x.cpu().contiguous() for key, x in tensors.items()}, path, {"progress": json.dumps(progress)}
            )
    for old in _names(run)[:-KEPT] if distributed.rank() == 0 else ():
        (stale := run / CHECKPOINTS / old).fs.rm(stale.path, recursive=True)


def _save_shards(run: RunFolder, name: str, tensors: dict[str, Tensor]) -> None:
    """Writes safetensors, since the default format needs a pickle. It returns once every worker's part is stored."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(scratch, save_distributed=True))
        for part in Path(scratch).rglob("*.safetensors"):
            with run.new_file(f"{name}/{part.name}") as path:
                shutil.move(part, path)
    distributed.gather(None)


def restore(run: RunFolder, state: State, backend: Backend) -> None:
    """Brings `state` to the latest checkpoint, if there is one."""
    if not (names := distributed.gather(_names(run))[0]):
        return
    with run.local(f"{CHECKPOINTS}/{names[-1]}") as path, torch.no_grad():
        try:
            progress = (_load_shards if path.is_dir() else _load_file)(path, state)
        except (SafetensorError, dcp.CheckpointException) as error:
            where, cause = run / CHECKPOINTS / names[-1], str(error).strip().splitlines()[-1]
            raise InputError(f"{where} is damaged ({cause}): delete it to resume from an earlier step.") from None
    state.scheduler.load_state_dict(progress["scheduler"])
    for group, rate in zip(state.optimizer.param_groups, state.scheduler.get_last_lr(), strict=True):
        group["lr"] = rate
    state.step, state.position, state.before = progress["step"], progress["position"], progress["before"]
    state.selection.standing = Standing(**progress.get("standing", {}))
    _set_random_state(progress["random"][distributed.rank()], backend)


def _load_file(path: Path, state: State) -> Progress:
    with safe_open(path, "pt") as file:
        keys = file.keys()
        _make_room(state, keys, {key: 0 for key in keys if not file.get_slice(key).get_shape()})
        for key, tensor in _tensors(state).items():
            tensor.copy_(distributed.shard_like(file.get_tensor(key), tensor))
        return json.loads(file.metadata()["progress"])


def _load_shards(folder: Path, state: State) -> Progress:
    progress = json.loads((folder / PROGRESS).read_bytes())
    _make_room(state, [*progress["tensors"], *progress["counters"]], progress["counters"])
    tensors = _tensors(state)
    with warnings.catch_warnings(action="ignore"):
        reader = dcp.HuggingFaceStorageReader(str(folder))
        dcp.load({key: tensors[key] for key in progress["tensors"]}, storage_reader=reader)
    return progress


def _make_room(state: State, keys: list[str], counters: dict[str, float]) -> None:
    """Gives the optimizer the tensors that it would only make in its first step."""
    for key in keys:
        if key.startswith("optimizer/"):
            _, name, field = key.split("/")
            parameter = state.parameters[name]
            counter = torch.tensor(float(counters[key]), device=parameter.device) if key in counters else None
            state.optimizer.state[parameter][field] = torch.zeros_like(parameter) if counter is None else counter


def last_tensors(run: RunFolder) -> dict[tuple[str, str], Tensor]:
    """Returns all that the latest checkpoint holds, by file and name."""
    with run.local(f"{CHECKPOINTS}/{_names(run)[-1]}") as path:
        files = path.glob("*.safetensors") if path.is_dir() else [path]
        return {(file.name, name): x.clone() for file in files for name, x in load_file(file).items()}


def _names(run: RunFolder) -> list[str]:
    folders = (path.parent for path in (run / CHECKPOINTS).glob(f"step-*/{PROGRESS}"))
    return sorted(path.name for path in (*(run / CHECKPOINTS).glob("step-*.safetensors"), *folders))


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
