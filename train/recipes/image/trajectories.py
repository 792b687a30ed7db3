"""A teacher's sampling runs, with all that a predictor needs to be trained on any of their steps."""

import hashlib
import json
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from modeling.kinds.image.model import ImageModel
from modeling.kinds.image.predictor import Skipping, reuse
from modeling.kinds.image.request import ImageBody
from quant.layers import BlockCall

FORMAT_VERSION = 1
BY_STEP = "hidden_states", "timestep", "hidden", "velocity"  # the other inputs are the same at every step

Trajectory = dict[str, Tensor]  # each [steps or 1, branches, ...]; guidance has two branches


def compute(model: ImageModel, bodies: Sequence[ImageBody]) -> list[Trajectory]:
    seen: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def note(name: str, value: object) -> None:
        if isinstance(value, Tensor) and (name in BY_STEP or not run.step):
            # One call may hold both branches, one after the other.
            seen[name][run.step].append(value.unflatten(0, (-1, len(bodies))).cpu())

    class Recording(Skipping):
        def __call__(self, call: BlockCall) -> Tensor:
            note("hidden", hidden := super().__call__(call))
            return hidden

    def after_call(_: object, __: object, inputs: dict[str, object], output: tuple[Tensor]) -> None:
        for name, value in (inputs | {"velocity": output[0]}).items():
            note(name, value)

    run = Recording(model.hf_model, 1, reuse)
    with model.hf_model.register_forward_hook(after_call, with_kwargs=True):
        model.sample([model.encode(body) for body in bodies], run, model.sampling.steps, "latent")
    whole = {name: torch.stack([torch.cat(calls) for calls in steps.values()]) for name, steps in seen.items()}
    return [{name: x[:, :, row].contiguous() for name, x in whole.items()} for row in range(len(bodies))]


class Store:
    """Each trajectory is computed once, and kept in a folder named after the teacher and its sampling."""

    def __init__(self, root: Path, model: ImageModel, revision: str) -> None:
        self._model = model
        self._folder = root / _digest([FORMAT_VERSION, revision, asdict(model.sampling) | {"full_every": None}])
        self._folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, bodies: Sequence[ImageBody]) -> list[Trajectory]:
        paths = [self._folder / f"{_digest(body)}.safetensors" for body in bodies]
        if not all(path.exists() for path in paths):
            # The whole batch, even where a crash left part of it: sums in another batch may round otherwise.
            for path, trajectory in zip(paths, compute(self._model, bodies), strict=True):
                if not path.exists():
                    save_file(trajectory, partial := path.with_suffix(f".{secrets.token_hex(4)}"))
                    partial.replace(path)
        return [load_file(path) for path in paths]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]
