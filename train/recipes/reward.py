"""A reward model: LoRA and a scalar head, trained to score the chosen reply above the rejected one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.chat.render import Renderer
from modeling.chat.reward import RewardModel
from modeling.network import load_config
from modeling.samples import shipped
from modeling.source import Source, locate
from modeling.tree.packing import tree_size
from train import tuning
from train.chat_recipe import SCORED_ROWS, ChatRecipe, pairwise_terms
from train.data.chats import read_pairs
from train.data.staging import Row, Rows
from train.recipe import Group, Intake
from train.schedule import Schedule

SIDES = "chosen", "rejected"
BEST_OF = 4  # of the model that `seatrial run reward` deploys, unless the settings say more than one


def _terms(model: RewardModel, rows: Sequence[Row], apart: bool = False) -> dict[str, Tensor]:
    return pairwise_terms(model([model.path(row["prompt"] + row[side]) for row in rows for side in SIDES], apart))


@torch.no_grad()
def _sums(model: RewardModel, rows: Sequence[Row]) -> dict[str, float]:
    return {name: total.item() for name, total in _terms(model, rows).items()} | {"count": len(rows)}


class RewardRecipe(ChatRecipe):
    kind = "reward"

    def build(self, base: Source, backend: Backend) -> RewardModel:
        network, own = self.tuned.network, self.settings.chat
        settings = replace(own, reward_template=own.template, reward_label=None, reward_tokens=None)
        return RewardModel(network.stock, network.backbone, base, settings)

    @staticmethod
    def intake(settings: Settings, base: Source) -> Intake:
        renderer, schedule = Renderer(base, settings.chat.template), tuning.check_base(settings, base)
        load_config(base, classifier=True)

        def measure(row: Row) -> int:
            texts = (renderer.text(row["prompt"] + row[side], open_reply=False) for side in SIDES)
            return tree_size([renderer.within(text, renderer.max_positions) for text in texts])

        return Intake(read_pairs, measure, schedule, ("head", "lora"), lambda: shipped("pairs"))

    def groups(self) -> dict[str, Group]:
        head, body = (
            [p for p in part.parameters() if p.requires_grad] for part in (self.model.score, self.model.backbone)
        )
        train = self.settings.train
        return {"head": Group(head, Schedule.of_head(train)), "lora": Group(body, Schedule.of_body(train))}

    def count(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def forward(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return _terms(self.model, rows, self.apart)

    def predict(self, rows: Sequence[Row]) -> list[dict[str, float]]:
        return [_sums(self.model, rows)]

    @staticmethod
    def score(model: Any, rows: Rows, settings: Settings) -> dict[str, float]:
        return ChatRecipe.metrics([_sums(model, batch) for batch in rows.batches(SCORED_ROWS)])

    @classmethod
    def to_submit(cls, model: str, settings: Settings) -> str:
        """The base itself, with its replies ranked by the new model."""
        settings.kind, settings.chat.reward = "chat", model
        settings.chat.best_of = settings.chat.best_of if settings.chat.best_of > 1 else BEST_OF
        return locate(settings.model.base)
