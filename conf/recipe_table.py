"""The one table of recipes. A recipe's class is named as "module:attribute", and only training imports it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

SHIPPED = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class RecipeEntry:
    recipe: str  # a subclass of `train.recipes.base.Recipe`
    defaults: Path  # a YAML file of settings, whose `recipe` is this entry's name


_BUILT_IN = {
    "decision": RecipeEntry("train.recipes.decision.recipe:DecisionRecipe", SHIPPED / "decision.yaml"),
    "sft": RecipeEntry("train.recipes.chat.sft:SftRecipe", SHIPPED / "sft.yaml"),
    "dpo": RecipeEntry("train.recipes.chat.dpo:DpoRecipe", SHIPPED / "dpo.yaml"),
    "reward": RecipeEntry("train.recipes.chat.reward:RewardRecipe", SHIPPED / "reward.yaml"),
    "rl": RecipeEntry("train.recipes.rl.recipe:RlRecipe", SHIPPED / "rl.yaml"),
    "flow": RecipeEntry("train.recipes.image.flow:FlowRecipe", SHIPPED / "flow.yaml"),
    "fusion": RecipeEntry("train.recipes.image.fusion:FusionRecipe", SHIPPED / "fusion.yaml"),
    "distil": RecipeEntry("train.recipes.distil.chat:ChatDistilRecipe", SHIPPED / "distil.yaml"),
    "distil-decision": RecipeEntry(
        "train.recipes.distil.decision:DecisionDistilRecipe", SHIPPED / "distil-decision.yaml"
    ),
}


@functools.cache
def recipes() -> Mapping[str, RecipeEntry]:
    """Returns Seatrial's own recipes, and those that installed packages add as `seatrial.recipes` entry points."""
    added = (point for point in entry_points(group="seatrial.recipes") if point.name not in _BUILT_IN)
    return _BUILT_IN | {point.name: point.load() for point in added}


def recipe_files() -> dict[str, Path]:
    """Returns the YAML file of each recipe, and of each shipped profile that builds on one."""
    profiles = {path.stem: path for path in SHIPPED.glob("*.yaml")}
    return profiles | {name: entry.defaults for name, entry in recipes().items()}
