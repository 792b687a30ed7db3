"""Supervised tuning: cross-entropy on the assistant's turns, and on nothing else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.chat.model import ChatModel
from modeling.chat.render import Renderer, Turn
from modeling.samples import shipped
from modeling.source import Source
from train import tuning
from train.chat_recipe import SCORED_ROWS, ChatRecipe, assistant_turns, group_names, size_of
from train.data.chats import read_conversations
from train.data.staging import Row, Rows
from train.recipe import Intake


def _turns(renderer: Renderer, rows: Sequence[Row]) -> list[Turn]:
    return [turn for row in rows for turn in assistant_turns(renderer, row["messages"], row["first"])]


@torch.no_grad()
def _sums(model: ChatModel, rows: Sequence[Row]) -> dict[str, float]:
    found, likeliest = model(_turns(model.renderer, rows))
    return {"accuracy": likeliest.sum().item(), "nll": -found.sum().item(), "count": len(found)}


class SftRecipe(ChatRecipe):
    @staticmethod
    def intake(settings: Settings, base: Source) -> Intake:
        renderer, schedule = Renderer(base, settings.chat.template), tuning.check_base(settings, base, may_be_full=True)
        return Intake(
            read_conversations,
            lambda row: size_of(_turns(renderer, [row])),
            schedule,
            group_names(settings),
            lambda: shipped("chat"),
        )

    def count(self, rows: Sequence[Row]) -> int:
        return sum(len(turn.reply) for turn in _turns(self.model.renderer, rows))

    def forward(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return {"loss": -self.model(_turns(self.model.renderer, rows), self.apart)[0].sum()}

    def predict(self, rows: Sequence[Row]) -> list[dict[str, float]]:
        return [_sums(self.model, rows)]

    @staticmethod
    def score(model: Any, rows: Rows, settings: Settings) -> dict[str, float]:
        return ChatRecipe.metrics([_sums(model, batch) for batch in rows.batches(SCORED_ROWS)])
