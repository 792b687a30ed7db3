"""What the recipes for chat models have in common."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.folder.source import Source
from modeling.kinds.chat.defaults import GenerationConfig
from modeling.kinds.chat.model import ChatModel
from modeling.kinds.chat.output import OutputLayer
from modeling.kinds.chat.render import Renderer, Turn
from modeling.kinds.chat.request import ChatBody, Messages
from modeling.tree.packing import tree_size
from train.data.chats import ChatRow, PairRow
from train.data.staging import RowT
from train.recipes import tuning
from train.recipes.base import Group, Recipe, Span
from train.recipes.schedule import Schedule

SCORED_ROWS = 16  # in one pass


class ChatRecipe(Recipe[RowT, dict[str, float]]):
    kind = "chat"
    is_classifier: ClassVar = False  # it trains a head that scores, in place of the output layer

    def __init__(self, settings: Settings, base: Source, backend: Backend, trees: bool = True) -> None:
        super().__init__(settings, base, backend)
        self.settings = settings
        self.tuned = tuning.TrainableModel(settings, base, backend, trees, classifier=self.is_classifier)
        self.model = self.build(base, backend)
        self.schedule = "plain" if base.is_plain else settings.train.schedule
        self._base = base

    def build(self, base: Source, backend: Backend) -> Any:
        network, sharded = self.tuned.network, self.settings.train.strategy == "fsdp"
        # A graph would hold the addresses of weights that training replaces.
        engine = replace(
            self.settings.engine, activations=tuning.activations(self.settings, backend), cuda_graphs=False
        )
        head = OutputLayer(network.hf_model, backend, engine, sharded, network.is_plain)
        # Rollouts come in groups large enough that drafts would gain nothing.
        return ChatModel(network, head, base, replace(self.settings.chat, draft_tokens=0), engine)

    @property
    def unshared(self) -> bool:
        return self.schedule == "plain"

    @property
    def tokens(self) -> int:  # type: ignore[override]
        return self.model.backbone.tokens_computed

    def groups(self) -> dict[str, Group]:
        [name] = group_names(self.settings)
        return {name: Group([p for p in self.parameters() if p.requires_grad], Schedule.of_body(self.settings.train))}

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.tuned.train(mode)
        return self

    @staticmethod
    def metrics(predictions: list[dict[str, float]]) -> dict[str, float]:
        """Returns means. Each prediction holds sums, and the `count` that they are over."""
        totals: Counter[str] = Counter()
        for prediction in predictions:
            totals.update(prediction)
        count = totals.pop("count")
        return {name: total / count for name, total in totals.items()}

    def save(self, to: Path) -> None:
        self.tuned.save(to)
        if not self.is_classifier:
            GenerationConfig(self._base).write(self.model.renderer, to)


def group_names(settings: Settings) -> tuple[str]:
    return ("weights" if settings.model.full else "lora",)


def assistant_turns(renderer: Renderer, messages: Messages, first: int = 0) -> list[Turn]:
    """Renders each turn as it was served, since a template may show a turn differently once it lies in the past."""
    places = [index for index in range(max(1, first), len(messages)) if messages[index]["role"] == "assistant"]
    places = [index for index in places if messages[index].get("weight", 1)]
    return [renderer.turn(messages[: index + 1]) for index in reversed(places)][::-1]  # the longest may be refused


def spans_of(renderer: Renderer, turns: Sequence[Turn]) -> list[list[Span]]:
    """Returns the texts that are trained on. A turn that goes on from the one before it is part of the same text."""
    texts: list[list[Span]] = []
    done: tuple[int, ...] = ()
    for turn in turns:
        if not done or turn.path[: min(len(done), turn.start)] != done:
            texts.append([])
            done = ()
        before, reply = (renderer.tokenizer.decode(part) for part in (turn.path[len(done) : turn.start], turn.reply))
        texts[-1] += Span(before), Span(reply, len(turn.reply))
        done = turn.path
    return texts


def whole_sides(row: PairRow) -> list[Messages]:
    return [row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]]


def gate_input(row: ChatRow, messages: Messages) -> ChatBody:
    return {"messages": messages, "template": row["template"]} if "template" in row else {"messages": messages}


def size_of(turns: Sequence[Turn]) -> int:
    return tree_size([turn.path for turn in turns])


def pairwise_terms(rewards: Tensor) -> dict[str, Tensor]:
    """Returns the Bradley-Terry loss, of rewards that are chosen and rejected in turn. A tie counts as half right."""
    margins = rewards[0::2] - rewards[1::2]
    loss = -torch.nn.functional.logsigmoid(margins).sum()
    return {"loss": loss, "accuracy": ((margins.detach().sign() + 1) / 2).sum(), "margin": margins.detach().sum()}
