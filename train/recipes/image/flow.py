"""Flow matching: at x = (1 - t) * picture + t * noise, the transformer learns the velocity noise - picture."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from conf.errors import InputError
from conf.schema import EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.folder.source import Source
from modeling.kinds.image import folder
from modeling.kinds.image.model import ImageModel
from modeling.network import adapter
from train.data import images
from train.data.images import PictureRow
from train.data.staging import by_input
from train.recipes.base import DataSpec, Group
from train.recipes.image.base import ImageRecipe, encoder_for, generator_for, sampling_for, squared_error
from train.recipes.schedule import Schedule

UNPROMPTED = 0.1  # the share of rows trained without their prompt, for a model that draws with guidance


class FlowRecipe(ImageRecipe[PictureRow]):
    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend)
        self._settings, self._base = settings.train, base
        transformer = folder.load_transformer(base)
        if settings.train.strategy != "fsdp":  # that moves each shard itself
            transformer.to(backend.device)
        if settings.model.full or backend.computes_in_fp32(EngineSettings()):
            transformer.float().requires_grad_(settings.model.full)
        self._adapter = None if settings.model.full else adapter.Trainable(transformer, settings.model, base)
        self.model = ImageModel(base, transformer, backend, sampling_for(settings, base), None)

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[PictureRow]:
        encode = encoder_for(settings, base)
        if folder.is_untrained(base) and not settings.model.full:
            raise InputError(f"{base.base} has no weights for an adapter to tune: set model.full=true.")
        read = functools.partial(images.read_pictures, size=encode.size, channels=encode.channels)
        return DataSpec(read, by_input(encode), "plain", ("transformer",), lambda: {"train": images.digits()})

    def groups(self) -> dict[str, Group]:
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return {"transformer": Group(trainable, Schedule.of_body(self._settings))}

    def train(self, mode: bool = True) -> Self:
        if self._adapter:
            self._adapter.train(mode)
        return self

    def forward(self, rows: Sequence[PictureRow]) -> dict[str, Tensor]:
        model, generators = self.model, [generator_for(row, self._settings.seed) for row in rows]
        times, chances = torch.stack([torch.rand(2, generator=own) for own in generators]).to(model.device).T
        prompts = [
            "" if model.sampling.guidance > 1 and chance < UNPROMPTED else row["input"]["prompt"]
            for row, chance in zip(rows, chances.tolist(), strict=True)
        ]
        with torch.no_grad():
            pixels = torch.stack([images.pixels(row) for row in rows]).to(model.device)
            pictures = model.family.latents(model.pipeline, pixels).float()
            conditions = model.family.conditions(model.pipeline, prompts)
        noise = torch.stack([torch.randn(pictures.shape[1:], generator=own) for own in generators]).to(pictures)
        x = torch.lerp(pictures, noise, times.view(-1, *[1] * (noise.dim() - 1)))
        inputs = {name: value.to(model.hf_model.dtype) for name, value in (conditions | {"hidden_states": x}).items()}
        velocity = model.hf_model(**inputs, timestep=1000 * times, return_dict=False)[0]
        self.tokens += len(rows) * model.encode.patches
        return {"loss": squared_error(velocity, noise - pictures)}

    def save(self, to: Path) -> None:
        folder.write_sampling(self.model.sampling, to)
        if self._adapter:
            self._adapter.save(to)
        else:
            folder.write_transformer(self.model.hf_model, {}, to)
            folder.copy_components(self._base, to)
