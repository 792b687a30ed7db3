"""Measures a chat or a reward model by the figures that its recipe reports."""

from pathlib import Path
from typing import ClassVar, cast

from conf.schema import Settings
from modeling.folder import gate_rows
from modeling.folder.gate_rows import GateRow
from modeling.folder.source import Source
from modeling.kinds.chat.measures import MATCHES
from modeling.kinds.chat.render import Renderer
from modeling.kinds.chat.request import ChatBody
from modeling.kinds.lookup import load_model
from train.data.chats import read_conversations
from train.data.staging import Measure, Reader, Row
from train.evaluation.base import Evaluator, gate_rows_in_file, test_rows
from train.evaluation.labelling import ChatLabeller
from train.evaluation.report import Evaluation, metrics_table
from train.recipes.chat.base import ChatRecipe
from train.recipes.chat.dpo import DpoRecipe
from train.recipes.chat.reward import RewardRecipe
from train.recipes.chat.sft import SftRecipe
from train.recipes.rl.recipe import RlRecipe


class _RecipeEvaluator(Evaluator):
    recipe: ClassVar[type[ChatRecipe]]

    def evaluate(self, source: Source, settings: Settings, folder: Path) -> Evaluation:
        spec = self.recipe.data_spec(settings, source)
        with test_rows(settings, spec.read, spec.measure) as (rows, _):
            metrics = self.recipe.score(load_model(source, self.recipe.kind, settings.engine), rows, settings)
        return Evaluation({"metrics": metrics}, [metrics_table({"test": metrics})])

    def inputs(self, source: Source, settings: Settings) -> tuple[Reader[Row], Measure[Row]]:
        renderer = Renderer(source, settings.chat.template)

        def measure(row: Row) -> int:
            messages = cast(ChatBody, row["input"])["messages"]
            return len(renderer.prompt(messages, renderer.max_positions // 2))

        return read_conversations, measure


class ChatEvaluator(_RecipeEvaluator):
    recipe = SftRecipe

    def labeller(self, source: Source, settings: Settings) -> ChatLabeller:
        return ChatLabeller(source, settings)


class RewardEvaluator(_RecipeEvaluator):
    recipe = RewardRecipe


def read_gate_rows(source: Source, settings: Settings) -> list[GateRow]:
    """Reads the file as `dpo` or `rl` does where the model comes from that recipe, and otherwise as `sft` does."""
    own = source.folder / gate_rows.ROWS
    measure = gate_rows.parse_rows(own.read_bytes())[0]["measure"] if own.exists() else ""
    recipe: type[ChatRecipe] = DpoRecipe if measure == "preference accuracy" else SftRecipe
    if (match := measure.removesuffix(" reward")) in MATCHES:
        recipe, settings = RlRecipe, settings.with_values({"rl.reward": match})
    spec = recipe.data_spec(settings, source)
    return gate_rows_in_file(settings, recipe, spec.read, spec.measure)
