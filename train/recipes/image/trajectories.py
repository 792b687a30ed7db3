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
from modeling.kinds.image.predictor import Predictor
from modeling.kinds.image.request import ImageBody
from modeling.kinds.image.skipping import Kept, Skipping
from quant.layers import BlockCall
from train import distributed

FORMAT_VERSION = 1
BY_STEP = "hidden_states", "timestep", "hidden", "velocity", "features"  # the other inputs are the same at every step

Trajectory = dict[str, Tensor]  # each [steps or 1, branches, ...]; guidance has two branches


def compute(model: ImageModel, bodies: Sequence[ImageBody], predictor: Predictor | None = None) -> list[Trajectory]:
    """With a `predictor`, it holds the "features" and the inputs that this meets on the steps which it predicts."""
    seen: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def note(name: str, value: object) -> None:
        if isinstance(value, Tensor) and (name in BY_STEP or not run.step):
            # One call may hold both branches, one after the other.
            seen[name][run.step].append(value.unflatten(0, (-1, len(bodies))).cpu())

    def predict(call: BlockCall, kept: Sequence[Kept], step: int) -> Tensor:
        assert predictor
        note("features", features := predictor.features(call, kept, step))
        return predictor.correct(call, features, [step])

    class Recording(Skipping):
        def __call__(self, call: BlockCall) -> Tensor:
            hidden = super().__call__(call)
            note("hidden", None if predictor else hidden)
            return hidden

    def after_call(_: object, __: object, inputs: dict[str, object], output: tuple[Tensor]) -> None:
        for name, value in (inputs if predictor else inputs | {"velocity": output[0]}).items():
            note(name, value)

    run = Recording(model.hf_model, model.sampling.schedule, predict if predictor else None)
    with model.hf_model.register_forward_hook(after_call, with_kwargs=True):
        model.sample([model.encode(body) for body in bodies], run, model.sampling.steps, "latent")
    whole = {name: torch.stack([torch.cat(calls) for calls in steps.values()]) for name, steps in seen.items()}
    return [{name: x[:, :, row].contiguous() for name, x in whole.items()} for row in range(len(bodies))]


class Store:
    """Each trajectory is computed once, and kept in a folder named after the teacher and its sampling."""

    def __init__(self, root: Path, model: ImageModel, revision: str, is_sharded: bool) -> None:
        self._model, self._is_sharded = model, is_sharded
        sampling = {key: value for key, value in asdict(model.sampling).items() if key != "full_steps"}
        self._folder = root / _digest([FORMAT_VERSION, revision, sampling | {"full_every": None}])
        self._folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, bodies: Sequence[ImageBody]) -> list[Trajectory]:
        paths = [self._folder / f"{_digest(body)}.safetensors" for body in bodies]
        lacking = not all(path.exists() for path in paths)
        if any(distributed.gather(lacking)) if self._is_sharded else lacking:  # a sharded teacher needs all workers
            # The whole batch, even where a crash left part of it: sums in another batch may round otherwise.
            for path, trajectory in zip(paths, compute(self._model, bodies), strict=True):
                if not path.exists():
                    save_file(trajectory, partial := path.with_suffix(f".{secrets.token_hex(4)}"))
                    partial.replace(path)
        return [load_file(path) for path in paths]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]
