"""`seatrial tune`."""

import functools
import shlex
from dataclasses import replace

from apps.cluster import connection
from apps.commands import training
from apps.result import Result, table
from conf.errors import InputError
from conf.load import override
from conf.schema import Settings
from conf.search import Search
from train.launch import tracking, tuner
from train.recipes.base import Objective, recipe_named
from train.run.folder import MODEL, RunFolder
from train.run.plan import prepare_run

HIGHER_IS_BETTER = {"accuracy": True, "micro_f1": True, "reward": True, "margin": True}
HIGHER_IS_BETTER |= dict.fromkeys(("brier", "nll", "ece", "loss", "flow_mse", "kl"), False)


def _objective(settings: Settings) -> Objective:
    if not (name := settings.tune.metric):
        return recipe_named(settings.recipe).objective
    if name not in HIGHER_IS_BETTER:
        raise InputError(f"tune.metric={name} is not valid: use one of {', '.join(HIGHER_IS_BETTER)}.")
    return Objective(name, HIGHER_IS_BETTER[name])


def tune(settings: Settings, search: Search) -> Result:
    tracking.check(settings)
    objective, chosen = _objective(settings), search.trials(settings)
    checked = [override(settings, overrides) for overrides in chosen]  # all of them, before any data is read
    trials: dict[str, list[str]] = {}  # by folder, since two ways to write a value give one run
    for number, (one, overrides) in enumerate(zip(checked, chosen, strict=True), 1):
        one = replace(one, out=settings.out and f"{settings.out.rstrip('/')}/trial-{number}")
        trials.setdefault(prepare_run(training.with_trained_base(one)).location, overrides)
    runs = list(map(RunFolder, trials))
    with connection.connected():
        outcomes = tuner.run_trials(runs, objective, settings.tune, functools.partial(training.placer_for, settings))

    listed = [
        {"run": run.location, "settings": trials[run.location], **vars(outcome)}
        for run, outcome in zip(runs, outcomes, strict=True)
    ]
    rows = (
        [" ".join(trials[run.location]), (run / "").name, outcome.status, outcome.validation.get(objective.figure)]
        for run, outcome in zip(runs, outcomes, strict=True)
    )
    shown = table(["settings", "run", "status", f"validation {objective.figure}"], rows)
    data = {"runs": listed, "metric": objective.figure}
    if not (finished := [pair for pair in zip(runs, outcomes, strict=True) if pair[1].status == tuner.FINISHED]):
        cause = next((outcome.error for outcome in outcomes if outcome.error), "")
        return Result(data | {"model": None, "error": f"No trial finished. {cause}"}, [shown], 1)
    best, _ = min(finished, key=lambda pair: objective.cost(pair[1].validation))
    model, winner = str(best / MODEL), trials[best.location]
    lines = f"The best has {' '.join(winner)}. To deploy it:", f"  seatrial submit {shlex.quote(model)} name=NAME"
    return Result(data | {"run": best.location, "model": model, "settings": winner}, [shown, *lines])
