"""A predictor for a frozen teacher's skipped steps: loss = flow_mse + fusion.hidden_weight * hidden_mse."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from conf.errors import InputError
from conf.home import home
from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.folder.source import Source
from modeling.kinds.image import folder, predictor
from modeling.kinds.image.model import ImageModel
from modeling.kinds.image.skipping import in_place_of_blocks
from modeling.kinds.lookup import uncached
from modeling.kinds.samples import FILES
from modeling.network.loading import place
from quant.layers import BlockCall, blocks
from train import distributed
from train.data import images
from train.data.images import PromptRow
from train.data.order import batch_at
from train.data.staging import Rows, by_input
from train.recipes import tuning
from train.recipes.base import DataSpec, Group, Objective
from train.recipes.image import trajectories
from train.recipes.image.base import ImageRecipe, encoder_for, generator_for, sampling_for, squared_error
from train.recipes.image.trajectories import Trajectory
from train.recipes.schedule import Schedule

MEASURED_PATCHES, MEASURED_ROWS = 2048, (4, 64)  # of the pictures by which the full steps are chosen
MOST_STEPS = 8  # of a row's skipped steps that run the blocks, and of those that do not, in one update


class FusionRecipe(ImageRecipe[PromptRow]):
    objective = Objective("flow_mse")

    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend)
        self._settings, self._backend, teacher = settings, backend, folder.load_transformer(base)
        sampling = replace(sampling_for(settings, base), full_every=settings.fusion.full_every)
        self.model = ImageModel(base, teacher, backend, sampling, None)
        is_sharded = settings.train.strategy == "fsdp"
        self._trajectories = (
            trajectories.Store(home() / "trajectories", self.model, base.base_revision, is_sharded)
            if settings.fusion.store
            else functools.partial(trajectories.compute, self.model)
        )

    def study(self, rows: Mapping[str, Rows[PromptRow]], format_version: int) -> None:
        teacher, engine = self.model.hf_model, uncached(tuning.activations(self._settings, self._backend))
        steps = self.model.sampling.steps if format_version >= 3 else None
        student = predictor.Predictor(teacher, self._settings.fusion.blocks, steps)
        self.model.predictor = student.to(self._backend.device, torch.float32).requires_grad_()
        if self._settings.train.strategy != "fsdp":
            place(teacher, self._backend, engine, fuse=False)
        elif engine.activations == "fp32":  # FSDP takes plain parameters, and moves each shard itself
            teacher.float()
        count = min(int(np.clip(MEASURED_PATCHES // self.model.encode.patches, *MEASURED_ROWS)), len(rows["train"]))
        self._measured = rows["train"].read(batch_at(0, count, len(rows["train"]), self._settings.train.seed))

    def begin(self) -> None:
        model = self.model
        if self._predictor.extrapolates:
            with self.shards.gathered():
                batch = [model.encode(row["input"]) for row in self._measured]
                steps = model.measure_schedule(batch, predictor.EXTRAPOLATION, len(model.sampling.schedule))
            model.sampling = replace(model.sampling, full_steps=distributed.gather(steps)[0])
        self._predictor.follow(model.sampling)
        self._skipped = [step for step in range(model.sampling.steps) if step not in model.sampling.schedule]

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[PromptRow]:
        def sample() -> dict[str, str]:
            if not (prompts := base.folder / FILES[0]).exists():
                raise InputError(f"{base.base} brings no prompts: name a file of them with data.train=FILE.")
            return {"train": str(prompts)}

        encode = encoder_for(settings, base)
        if folder.is_untrained(base):
            raise InputError(f"{base.base} has no weights: train it with the flow recipe first.")
        read = functools.partial(images.read_prompts, seeds=settings.fusion.seeds)
        return DataSpec(read, by_input(encode), "plain", ("fusion", "blocks"), sample)

    @property
    def _predictor(self) -> predictor.Predictor:
        assert self.model.predictor
        return self.model.predictor

    def train(self, mode: bool = True) -> Self:
        return self  # the teacher's blocks, and their copies, always compute as they do in service

    def layers(self) -> list[nn.Module]:
        return list(self._predictor.blocks)

    def frozen_layers(self) -> list[nn.Module]:
        return list(blocks(self.model.hf_model).values())

    def groups(self) -> dict[str, Group]:
        return {
            "fusion": Group(list(self._predictor.fusion.parameters()), Schedule.of_head(self._settings.train)),
            "blocks": Group(list(self._predictor.blocks.parameters()), Schedule.of_body(self._settings.train)),
        }

    def _examples(self, rows: Sequence[PromptRow]) -> list[Trajectory]:
        """Returns what the predictor meets when it draws the rows' pictures, beside what it should give there.

        The steps that run its blocks make one batch, and the others a second.
        """
        bodies, batches = [row["input"] for row in rows], defaultdict[bool, list[Trajectory]](list)
        taught, own = self._trajectories(bodies), trajectories.compute(self.model, bodies, self._predictor)
        torch.clear_autocast_cache()  # it would go on giving weights that were cast without gradients
        for row, teacher, student in zip(rows, taught, own, strict=True):
            order = torch.randperm(len(self._skipped), generator=generator_for(row, self._settings.train.seed))
            for runs_blocks in (True, False):
                places = [x for x in order.tolist() if self._predictor.runs_blocks(self._skipped[x]) == runs_blocks]
                if places := places[: MOST_STEPS if self._predictor.extrapolates else 1]:
                    batches[runs_blocks].append(self._example(student, teacher, places))
        return [
            {name: torch.cat([x[name] for x in batch]).to(self.model.device) for name in batch[0]}
            for batch in batches.values()
        ]

    def _example(self, student: Trajectory, teacher: Trajectory, places: list[int]) -> Trajectory:
        steps, features = torch.tensor(self._skipped)[places], student["features"][places]
        example, wanted = ({name: x[steps % len(x)] for name, x in run.items()} for run in (student, teacher))
        velocity = wanted["velocity"].float()
        if self._predictor.extrapolates:  # add what would bring it back onto the teacher's way within a step
            stray = example["hidden_states"].float() - wanted["hidden_states"].float()
            velocity = velocity + stray * self.model.sampling.steps
        example |= {"features": features, "steps": steps[:, None].expand(features.shape[:2])}
        return {
            name: x.flatten(0, 1) for name, x in (example | {"hidden": wanted["hidden"], "velocity": velocity}).items()
        }

    def _errors(self, inputs: Trajectory) -> Tensor:
        """Returns the squared errors of the velocity and of the hidden state."""
        features, steps, hidden, velocity = (inputs.pop(name) for name in ("features", "steps", "hidden", "velocity"))
        predicted = []

        def predict(call: BlockCall) -> Tensor:
            predicted.append(self._predictor.correct(call, features, steps.tolist()))
            return predicted[0]

        with in_place_of_blocks(self.model.hf_model, predict):
            found = self.model.hf_model(**inputs, return_dict=False)[0]
        self.tokens += hidden.shape[:2].numel()
        return torch.stack([squared_error(found, velocity), squared_error(predicted[0], hidden)])

    def forward(self, rows: Sequence[PromptRow]) -> dict[str, Tensor]:
        batches = self._examples(rows)
        each = sum(len(batch["steps"]) for batch in batches) // len(rows)  # steps, times the branches of guidance
        flow_mse, hidden_mse = torch.stack(list(map(self._errors, batches))).sum(0) / each
        loss = flow_mse + self._settings.fusion.hidden_weight * hidden_mse
        return {"loss": loss, "flow_mse": flow_mse, "hidden_mse": hidden_mse}

    def save(self, to: Path) -> None:
        folder.write_sampling(self.model.sampling, to)
        save_file(self._predictor.state_dict(), to / predictor.FILE)
