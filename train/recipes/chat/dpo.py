"""Direct preference optimisation (Rafailov et al. 2023), against the policy that the run started from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.folder.gate_rows import Labelled
from modeling.folder.source import Source
from modeling.kinds.chat.render import Renderer, Turn
from modeling.kinds.samples import shipped
from train.data.chats import PairRow, read_pairs
from train.recipes import tuning
from train.recipes.base import DataSpec, Objective
from train.recipes.chat.base import (
    ChatRecipe,
    assistant_turns,
    gate_input,
    group_names,
    pairwise_terms,
    size_of,
    spans_of,
    whole_sides,
)
from train.recipes.chat.shown import checked


def _sides(renderer: Renderer, rows: Sequence[PairRow]) -> list[list[Turn]]:
    """Returns the turns of each row's chosen side, and then those of its rejected side."""
    return [
        assistant_turns(renderer.using(row.get("template")), side, len(row["prompt"]))
        for row in rows
        for side in whole_sides(row)
    ]


class DpoRecipe(ChatRecipe[PairRow]):
    objective = Objective("accuracy", higher_is_better=True)  # the loss depends on `dpo.beta`

    def begin(self) -> None:
        self._initial = tuning.InitialPolicy(self.tuned, self.shards)

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[PairRow]:
        renderer, schedule = Renderer(base, settings.chat.template), tuning.check_base(settings, base, may_be_full=True)
        return DataSpec(
            checked(read_pairs, renderer, whole_sides),
            lambda row: size_of([turn for side in _sides(renderer, [row]) for turn in side]),
            schedule,
            group_names(settings),
            lambda: shipped("pairs"),
            show=lambda row: [text for side in _sides(renderer, [row]) for text in spans_of(renderer, side)],
        )

    def count(self, rows: Sequence[PairRow]) -> int:
        return len(rows)

    def forward(self, rows: Sequence[PairRow]) -> dict[str, Tensor]:
        sides = _sides(self.model.renderer, rows)
        turns = [turn for side in sides for turn in side]
        with self._initial.in_place(self.training):
            initial, _ = self.model(turns, self.unshared)
        gains = (self.model(turns, self.unshared)[0] - initial).split(
            [sum(len(t.reply) for t in side) for side in sides]
        )
        rewards = self.settings.dpo.beta * torch.stack([gain.sum() for gain in gains])
        return pairwise_terms(rewards)

    @torch.no_grad()
    def predict(self, rows: Sequence[PairRow]) -> list[dict[str, float]]:
        return [{name: total.item() for name, total in self.forward(rows).items()} | {"count": len(rows)}]

    @staticmethod
    def gate_row(row: PairRow, settings: Settings) -> Labelled:
        sides = [row["chosen"], row["rejected"]]
        return {"input": gate_input(row, row["prompt"]), "measure": "preference accuracy", "label": sides}
