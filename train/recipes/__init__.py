"""The recipes, one in each file."""

from train.recipe import Recipe
from train.recipes.decision import DecisionRecipe

RECIPES: dict[str, type[Recipe]] = {"decision": DecisionRecipe}
