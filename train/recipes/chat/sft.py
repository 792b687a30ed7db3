"""Supervised tuning: cross-entropy on the assistant's turns, and on nothing else."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.folder.gate_rows import Labelled
from modeling.folder.source import Source
from modeling.kinds.chat.model import ChatModel
from modeling.kinds.chat.render import Renderer, Turn
from modeling.kinds.samples import shipped
from train.data.chats import ConversationRow, read_conversations
from train.data.staging import Rows
from train.recipes import tuning
from train.recipes.base import DataSpec, Objective
from train.recipes.chat.base import SCORED_ROWS, ChatRecipe, assistant_turns, gate_input, group_names, size_of, spans_of
from train.recipes.chat.shown import checked


def _turns(renderer: Renderer, rows: Sequence[ConversationRow]) -> list[Turn]:
    turns = []
    for row in rows:
        if "text" in row:
            turns.append(renderer.document(row["text"]))
        else:
            turns += assistant_turns(renderer.using(row.get("template")), row["messages"], row["first"])
    return turns


@torch.no_grad()
def _sums(model: ChatModel, rows: Sequence[ConversationRow]) -> dict[str, float]:
    found, likeliest = model(_turns(model.renderer, rows))
    return {"accuracy": likeliest.sum().item(), "nll": -found.sum().item(), "count": len(found)}


class SftRecipe(ChatRecipe[ConversationRow]):
    objective = Objective("nll")

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[ConversationRow]:
        renderer, schedule = Renderer(base, settings.chat.template), tuning.check_base(settings, base, may_be_full=True)
        return DataSpec(
            checked(read_conversations, renderer, lambda row: [row["messages"]]),
            lambda row: size_of(_turns(renderer, [row])),
            schedule,
            group_names(settings),
            lambda: shipped("chat"),
            show=lambda row: spans_of(renderer, _turns(renderer, [row])),
        )

    def count(self, rows: Sequence[ConversationRow]) -> int:
        return sum(len(turn.reply) for turn in _turns(self.model.renderer, rows))

    def forward(self, rows: Sequence[ConversationRow]) -> dict[str, Tensor]:
        return {"loss": -self.model(_turns(self.model.renderer, rows), self.unshared)[0].sum()}

    def predict(self, rows: Sequence[ConversationRow]) -> list[dict[str, float]]:
        return [_sums(self.model, rows)]

    @staticmethod
    def score(model: ChatModel, rows: Rows[ConversationRow], settings: Settings) -> dict[str, float]:
        return ChatRecipe.metrics([_sums(model, batch) for batch in rows.batches(SCORED_ROWS)])

    @staticmethod
    def gate_row(row: ConversationRow, settings: Settings) -> Labelled | None:
        if "text" in row:
            return None
        return {"input": gate_input(row, row["messages"][:-1]), "measure": "likelihood", "label": row["messages"][-1:]}
