"""A predictor for a frozen teacher's skipped steps: loss = flow_mse + fusion.hidden_weight * hidden_mse."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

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
from modeling.kinds.lookup import uncached
from modeling.kinds.samples import FILES
from modeling.network.loading import place
from quant.layers import BlockCall
from train.data import images
from train.data.images import PromptRow
from train.data.staging import by_input
from train.recipes import tuning
from train.recipes.base import DataSpec, Group
from train.recipes.image import trajectories
from train.recipes.image.base import ImageRecipe, encoder_for, generator_for, sampling_for, squared_error
from train.recipes.schedule import Schedule


class FusionRecipe(ImageRecipe[PromptRow]):
    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend)
        self._settings, teacher = settings, folder.load_transformer(base)
        student = (
            predictor.Predictor(teacher, settings.fusion.blocks).to(backend.device, torch.float32).requires_grad_()
        )
        place(teacher, backend, uncached(tuning.activations(settings, backend)), fuse=False)
        sampling = replace(sampling_for(settings, base), full_every=settings.fusion.full_every)
        self.model = ImageModel(base, teacher, backend, sampling, student)
        self._skipped = [step for step in range(sampling.steps) if step % sampling.full_every]
        self._trajectories = (
            trajectories.Store(home() / "trajectories", self.model, base.base_revision)
            if settings.fusion.store
            else functools.partial(trajectories.compute, self.model)
        )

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

    def groups(self) -> dict[str, Group]:
        return {
            "fusion": Group(list(self._predictor.fusion.parameters()), Schedule.of_head(self._settings.train)),
            "blocks": Group(list(self._predictor.blocks.parameters()), Schedule.of_body(self._settings.train)),
        }

    def forward(self, rows: Sequence[PromptRow]) -> dict[str, Tensor]:
        """Each row stands for one of its trajectory's skipped steps."""
        picked = []
        for row, trajectory in zip(rows, self._trajectories([row["input"] for row in rows]), strict=True):
            generator = generator_for(row, self._settings.train.seed)
            step = self._skipped[torch.randint(len(self._skipped), (), generator=generator)]
            kept = trajectory["hidden"][step - step % self.model.sampling.full_every]
            picked.append({name: x[step % len(x)] for name, x in trajectory.items()} | {"kept": kept})
        inputs = {name: torch.cat([one[name] for one in picked]).to(self.model.device) for name in picked[0]}
        kept, hidden, velocity = (inputs.pop(name) for name in ("kept", "hidden", "velocity"))
        predicted = []

        def predict(call: BlockCall) -> Tensor:
            predicted.append(self._predictor(call, [kept]))
            return predicted[0]

        with predictor.in_place_of_blocks(self.model.hf_model, predict):
            found = self.model.hf_model(**inputs, return_dict=False)[0]
        self.tokens += kept.shape[:2].numel()
        branches = len(kept) // len(rows)
        flow_mse, hidden_mse = squared_error(found, velocity) / branches, squared_error(predicted[0], hidden) / branches
        loss = flow_mse + self._settings.fusion.hidden_weight * hidden_mse
        return {"loss": loss, "flow_mse": flow_mse, "hidden_mse": hidden_mse}

    def save(self, to: Path) -> None:
        folder.write_sampling(self.model.sampling, to)
        save_file(self._predictor.state_dict(), to / predictor.FILE)
