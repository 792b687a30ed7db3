"""The recipes, one in each file."""

from train.recipe import Recipe
from train.recipes.decision import DecisionRecipe
from train.recipes.flow import FlowRecipe
from train.recipes.fusion import FusionRecipe

RECIPES: dict[str, type[Recipe]] = {"decision": DecisionRecipe, "flow": FlowRecipe, "fusion": FusionRecipe}
