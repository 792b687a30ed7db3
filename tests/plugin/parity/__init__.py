"""A toy that tells whether a byte is odd. Every process imports this module, so it imports nothing heavy."""

from pathlib import Path

from conf.kinds import KindEntry
from conf.recipe_table import RecipeEntry

KIND = KindEntry(
    model="parity.model:ParityKind",
    evaluator="parity.training:ParityEvaluator",
    traffic="parity.protocol:TRAFFIC",
    requests=("parity.route:ParityRequest",),
    form=Path(__file__).with_name("form.js"),
)
RECIPE = RecipeEntry("parity.training:ParityRecipe", Path(__file__).with_name("defaults.yaml"))
