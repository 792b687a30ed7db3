"""A reward model: LoRA and a scalar head, trained to score the chosen reply above the rejected one."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.folder.source import Source, locate
from modeling.kinds.chat.render import BREAK, Renderer
from modeling.kinds.chat.reward import RewardModel
from modeling.kinds.samples import shipped
from modeling.network.loading import load_config
from modeling.tree.packing import tree_size
from train.data.chats import PairRow, read_pairs
from train.data.staging import Rows
from train.recipes import tuning
from train.recipes.base import DataSpec, Group, Span
from train.recipes.chat.base import SCORED_ROWS, ChatRecipe, pairwise_terms, whole_sides
from train.recipes.chat.shown import checked
from train.recipes.schedule import Schedule

BEST_OF = 4  # of the model that `seatrial run reward` deploys, unless the settings say more than one


def _terms(model: RewardModel, rows: Sequence[PairRow], unshared: bool = False) -> dict[str, Tensor]:
    paths = [model.path(messages, row.get("template")) for row in rows for messages in whole_sides(row)]
    return pairwise_terms(model(paths, unshared))


@torch.no_grad()
def _sums(model: RewardModel, rows: Sequence[PairRow]) -> dict[str, float]:
    return {name: total.item() for name, total in _terms(model, rows).items()} | {"count": len(rows)}


class RewardRecipe(ChatRecipe[PairRow]):
    kind = "reward"
    is_classifier = True

    def build(self, base: Source, backend: Backend) -> RewardModel:
        network, own = self.tuned.network, self.settings.chat
        settings = replace(own, reward_template=own.template, reward_label=None, reward_tokens=None)
        return RewardModel(network.hf_model, network.backbone, base, settings)

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[PairRow]:
        renderer, schedule = Renderer(base, settings.chat.template), tuning.check_base(settings, base)
        load_config(base, classifier=True)

        def texts(row: PairRow) -> list[str]:
            return [renderer.using(row.get("template")).text(side, open_reply=False) for side in whole_sides(row)]

        return DataSpec(
            checked(read_pairs, renderer, whole_sides),
            lambda row: tree_size([renderer.within(text, renderer.max_positions) for text in texts(row)]),
            schedule,
            ("head", "lora"),
            lambda: shipped("pairs"),
            show=lambda row: [
                [Span(text.replace(BREAK, "")), Span(side, 1)]
                for text, side in zip(texts(row), ("chosen", "rejected"), strict=True)
            ],
        )

    def groups(self) -> dict[str, Group]:
        head, body = (
            [p for p in part.parameters() if p.requires_grad] for part in (self.model.score, self.model.backbone)
        )
        train = self.settings.train
        return {"head": Group(head, Schedule.of_head(train)), "lora": Group(body, Schedule.of_body(train))}

    def count(self, rows: Sequence[PairRow]) -> int:
        return len(rows)

    def forward(self, rows: Sequence[PairRow]) -> dict[str, Tensor]:
        return _terms(self.model, rows, self.unshared)

    def predict(self, rows: Sequence[PairRow]) -> list[dict[str, float]]:
        return [_sums(self.model, rows)]

    @staticmethod
    def score(model: RewardModel, rows: Rows[PairRow], settings: Settings) -> dict[str, float]:
        return ChatRecipe.metrics([_sums(model, batch) for batch in rows.batches(SCORED_ROWS)])

    @classmethod
    def to_submit(cls, model: str, settings: Settings) -> tuple[str, Settings]:
        """Returns the base itself, with its replies ranked by the new model."""
        best_of = settings.chat.best_of if settings.chat.best_of > 1 else BEST_OF
        ranked = settings.with_values({"kind": "chat", "chat.reward": model, "chat.best_of": best_of})
        return locate(settings.model.base), ranked
