"""The recipes, one in each file."""

from train.recipe import Recipe
from train.recipes.decision import DecisionRecipe
from train.recipes.dpo import DpoRecipe
from train.recipes.flow import FlowRecipe
from train.recipes.fusion import FusionRecipe
from train.recipes.reward import RewardRecipe
from train.recipes.rl import RlRecipe
from train.recipes.sft import SftRecipe

RECIPES: dict[str, type[Recipe]] = {
    "decision": DecisionRecipe,
    "sft": SftRecipe,
    "dpo": DpoRecipe,
    "reward": RewardRecipe,
    "rl": RlRecipe,
    "flow": FlowRecipe,
    "fusion": FusionRecipe,
}
