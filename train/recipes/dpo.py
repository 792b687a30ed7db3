"""Direct preference optimisation (Rafailov et al. 2023), against the policy that the run started from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.chat.render import Renderer, Turn
from modeling.samples import shipped
from modeling.source import Source
from train import tuning
from train.chat_recipe import ChatRecipe, assistant_turns, group_names, pairwise_terms, refuse_sharding, size_of
from train.data.chats import read_pairs
from train.data.staging import Row
from train.recipe import Intake


def _sides(renderer: Renderer, rows: Sequence[Row]) -> list[list[Turn]]:
    """Chosen and rejected in turn."""
    return [
        assistant_turns(renderer, row["prompt"] + row[side], len(row["prompt"]))
        for row in rows
        for side in ("chosen", "rejected")
    ]


class DpoRecipe(ChatRecipe):
    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend)
        self._initial = tuning.InitialPolicy(self.tuned)

    @staticmethod
    def intake(settings: Settings, base: Source) -> Intake:
        refuse_sharding(settings)
        renderer, schedule = Renderer(base, settings.chat.template), tuning.check_base(settings, base, may_be_full=True)
        return Intake(
            read_pairs,
            lambda row: size_of([turn for side in _sides(renderer, [row]) for turn in side]),
            schedule,
            group_names(settings),
            lambda: shipped("pairs"),
        )

    def count(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def forward(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        sides = _sides(self.model.renderer, rows)
        turns = [turn for side in sides for turn in side]
        with self._initial.in_place(self.training):
            initial, _ = self.model(turns, self.apart)
        gains = (self.model(turns, self.apart)[0] - initial).split([sum(len(t.reply) for t in side) for side in sides])
        rewards = self.settings.dpo.beta * torch.stack([gain.sum() for gain in gains])
        return pairwise_terms(rewards)

    @torch.no_grad()
    def predict(self, rows: Sequence[Row]) -> list[dict[str, float]]:
        return [{name: total.item() for name, total in self(rows).items()} | {"count": len(rows)}]
