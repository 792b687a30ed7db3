"""The training that `quant.method=distil` needs before a model can be converted."""

import logging

from conf.errors import InputError
from conf.kinds import kinds
from conf.load import flatten, load, restore
from conf.schema import Settings
from modeling.folder.source import Source, locate
from modeling.kinds.lookup import kind_named
from quant.checkpoint import is_fp4

log = logging.getLogger("seatrial")

PASSED_ON = "train.", "data.", "distil.", "serve.start_timeout_s"
NEXT_TOKENS = "distil"  # the recipe for a plain language model, whatever it is then used for


def check(kind: str, settings: Settings) -> None:
    if settings.quant.method == "distil" and not kinds()[kind].distiller:
        raise InputError(f"quant.method=distil is not valid for the kind {kind}: use auto.")


def needs_run(settings: Settings) -> bool:
    return settings.quant.method == "distil" and not settings.quant.distilled


def settings_of_run(model: str, source: Source | None, kind: str, settings: Settings, trains: bool = False) -> Settings:
    """In a command that `trains` the model too, the training settings are that training's, but for the workers."""
    check(kind, settings)
    is_plain_model = source and not source.manifest and not kind_named(kind).is_marked(source)
    recipe = NEXT_TOKENS if is_plain_model else kinds()[kind].distiller
    passed_on = ("train.workers", "train.gpus", *PASSED_ON[2:]) if trains else PASSED_ON
    usual = flatten(Settings())
    given = {key: x for key, x in flatten(settings).items() if key.startswith(passed_on) and x != usual[key]}
    given |= {"model.base": model, "model.revision": None if trains else settings.model.revision}
    log.info(f"Distilling it into FP4, with the {recipe} recipe.")
    return restore(flatten(load(recipe)) | {"distil.keep_dense": list(settings.quant.keep_dense)} | given)


def with_run(model: str, source: Source, kind: str, settings: Settings) -> Settings:
    """Returns the settings with `quant.distilled` filled in, if they ask for distilling."""
    if not needs_run(settings) or is_fp4(source.network):
        return settings
    from apps.commands import training

    trained = training.train(settings_of_run(locate(model), source, kind, settings))
    return settings.with_values({"quant.distilled": trained.data["model"]})
