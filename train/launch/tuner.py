"""Runs several runs as the trials of Ray Tune, whose scheduler stops the poor ones early."""

import contextlib
import io
import logging
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from conf.errors import CheckError, InputError
from conf.progress import heartbeat
from conf.schema import TuneSettings
from modeling.backends.placement import Placer
from train.launch import tracking, trainer
from train.recipes.base import Objective
from train.run import folder as files
from train.run.folder import RunFolder
from train.run.lock import only_trainer
from train.run.plan import Plan

log = logging.getLogger("seatrial")

FIRST_SHARE = 1 / 3  # of its steps, after which a trial is held against the earlier ones
FINISHED, STOPPED, FAILED = "finished", "stopped", "failed"


@dataclass(frozen=True)
class Outcome:
    status: str
    validation: dict[str, float]
    error: str | None = None


def run_trials(
    runs: Sequence[RunFolder], objective: Objective, settings: TuneSettings, placer: Callable[[], Placer]
) -> list[Outcome]:
    """A stopped trial is a run that has paused, so its own command finishes it."""
    outcomes, tracker = dict[int, Outcome](), tracking.environment()

    class Listener(tune.Callback):
        def on_trial_result(self, result: dict[str, dict], **_: object) -> None:
            number, told = result["config"]["number"], result["outcome"]
            outcomes[number] = outcome = Outcome(**told)
            where = "at its end" if outcome.status == FINISHED else "after a third of its steps"
            text = outcome.error or f"{objective.figure} {outcome.validation[objective.figure]:.4g} {where}."
            log.info(f"Trial {number + 1} of {len(runs)}: {text}")

    def trial(config: dict[str, int]) -> None:
        run = runs[config["number"]]
        os.environ |= tracker
        for stage in (_first_part, _whole) if settings.stop_early else (_whole,):
            try:
                outcome = stage(run, placer())
                cost = objective.cost(outcome.validation)
            except (CheckError, InputError) as error:
                outcome, cost = Outcome(FAILED, {}, str(error)), math.nan
            tune.report({"cost": cost, "outcome": vars(outcome)})
            if outcome.status == FAILED:
                return

    scheduler = ASHAScheduler(max_t=2, grace_period=1, reduction_factor=2) if settings.stop_early else None
    here = {f"node:{ray.util.get_node_ip_address()}": 0.001}  # Tune's own files are on this node; workers go anywhere
    with tempfile.TemporaryDirectory() as scratch, heartbeat(f"Training {len(runs)} trials"):
        tuner = tune.Tuner(
            tune.with_resources(trial, tune.PlacementGroupFactory([here])),
            param_space={"number": tune.grid_search(list(range(len(runs))))},
            tune_config=tune.TuneConfig(
                metric="cost", mode="min", scheduler=scheduler, max_concurrent_trials=settings.parallel
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0, callbacks=[Listener()]),
        )
        with contextlib.redirect_stdout(io.StringIO()):  # even with verbose=0, Tune prints its scratch folders
            results = trainer.off_the_main_thread(tuner.fit)
    for result in (result for result in results if result.error):
        outcomes[result.config["number"]] = Outcome(FAILED, {}, str(result.error).strip().splitlines()[-1])
    return [outcomes[number] for number in range(len(runs))]


def _first_part(run: RunFolder, placer: Placer) -> Outcome:
    step = math.ceil(FIRST_SHARE * Plan.from_json(run.read(files.PLAN)).steps)
    if not (run.read(files.RESULT) or _figures_from(run, step)):
        with only_trainer(run), tracking.reporting(run):
            trainer.fit(run, placer, pause_at=step)
    return Outcome(STOPPED, figures) if (figures := _figures_from(run, step)) else _whole(run, placer)


def _figures_from(run: RunFolder, step: int) -> dict[str, float]:
    """Returns the first validation figures at or after the step."""
    for row in run.read_log(files.METRICS)[step - 1 :]:
        if figures := {key.removeprefix("validation_"): x for key, x in row.items() if key.startswith("validation_")}:
            return figures
    return {}


def _whole(run: RunFolder, placer: Placer) -> Outcome:
    return Outcome(FINISHED, trainer.train(run, placer).metrics.validation)
