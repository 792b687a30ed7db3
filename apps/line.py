"""`seatrial run` and `seatrial submit`: a model's way into service."""

import contextlib
import functools
import json
import logging
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from apps import cluster, overview, serving, training
from apps.result import Result
from conf.errors import InputError
from conf.schema import Settings
from load_tests.traffic import TRAFFIC
from modeling.chat.reward import check_reward
from modeling.placement import NoRoomError
from modeling.source import locate, open_source
from quant.checkpoint import is_fp4
from registry.stores import Stores
from registry.submission import Status, Submission
from serve import pipeline, service
from serve.conversion import served_kind
from serve.fleet import Fleet
from train import trainer
from train.evaluate import sample_inputs
from train.plan import prepare_run
from train.recipes import RECIPES
from train.run_folder import RunFolder

log = logging.getLogger("seatrial")


def run(settings: Settings) -> Result:
    stores = Stores.from_environment()
    serving.check_address(settings)
    stores.registry()
    _locate_reward(settings)
    training.train_base(settings)
    folder = prepare_run(settings)
    settings.name = settings.name or settings.recipe
    precisions = ["bf16", "fp4"] if settings.precision in (None, "both") else [str(settings.precision)]
    with cluster.connected() as lasting:
        if lasting and not service.current():
            service.check_address(settings.serve)
        trained = training.finish(folder, settings)
        fleet = service.join(stores, settings, supervised=lasting)
        model = RECIPES[settings.recipe].to_submit(trained.data["model"], settings)
        submissions = _submit(fleet, model, precisions, settings)
        submissions = _with_quality(fleet, submissions, folder)
    deployed = [submission for submission in submissions if submission.status == Status.DEPLOYED]
    display = [*trained.display, overview.submissions_table(submissions), *overview.reasons(submissions)]
    display += _how_to_query(fleet, deployed[0], lasting) if deployed else []
    data = trained.data | {"submissions": [submission.to_json() for submission in submissions]}
    return Result(data, display, 0 if deployed == submissions else 1)


def submit(model: str, settings: Settings) -> Result:
    if settings.precision == "both":
        raise InputError("precision=both is not valid here: submit bf16 and fp4 one after the other.")
    serving.check_address(settings)
    settings.name = settings.name or re.sub(r"[^A-Za-z0-9]+", "-", Path(model).name).strip("-")[:63] or "model"
    precision, inputs = settings.precision or "bf16", None
    _locate_reward(settings)
    if "://" not in model:  # a remote folder is only opened on the cluster
        source = open_source(model, settings.model.revision)
        settings.kind = served_kind(source, settings.kind)
        precision = settings.precision or ("fp4" if is_fp4(source.network) else "bf16")
        inputs = sample_inputs(source, settings.kind, settings) if settings.data.train else None
        model = str(source.folder) if Path(model).expanduser().is_dir() or settings.model.revision else model
    with serving.fleet_for(settings) as fleet:
        [submission] = _submit(fleet, model, [precision], settings, inputs)
    return overview.one(submission, submission.status == Status.DEPLOYED)


def _locate_reward(settings: Settings) -> None:
    """Checks it before anything slow. The pipeline may run in another folder than this command."""
    if (name := settings.chat.reward) and "://" not in name:
        check_reward(open_source(name), settings.chat)
        settings.chat.reward = locate(name)


def _submit(
    fleet: Fleet, model: str, precisions: Sequence[str], settings: Settings, inputs: list[Any] | None = None
) -> list[Submission]:
    """All are submitted before any is deployed, so that none rolls out against another."""
    with contextlib.ExitStack() as held:
        ids = []
        for precision in precisions:
            ids.append(id := fleet.registry.create(model, str(settings.name), precision, settings).id)
            held.enter_context(fleet.holding(id))
            fleet.registry.set_entry(pipeline.inputs_key(id), inputs)
        try:
            for id in ids if ids[1:] else ():  # a conversion holds both precisions, so it may not fit beside a replica
                pipeline.finish(fleet, id, is_command=True, deploy=False)
            return [pipeline.finish(fleet, id, is_command=True) for id in ids]
        except KeyboardInterrupt:
            for id in ids:
                if fleet.registry.move(id, Status.FAILED, "Its command was interrupted."):
                    fleet.settle(id)
            raise


def _with_quality(fleet: Fleet, submissions: list[Submission], run: RunFolder) -> list[Submission]:
    """Scores the very folders that are served, on the rows that scored the trained model."""
    stored = [s for s in submissions if s.status in (Status.DEPLOYED, Status.INACTIVE)]
    log.info("Scoring each precision.")
    folders = [functools.partial(fleet.artifacts.fetch, s.id, str(s.artifact_hash)) for s in stored]
    try:
        scores = trainer.score(run, folders, submissions[0].settings.engine, fleet.placer)
    except NoRoomError as error:
        log.warning(f"The precisions were not scored. {error}")
        return submissions
    for submission, figures in zip(stored, scores, strict=True):
        fleet.registry.update(submission.id, figures={"quality": figures})
    return [fleet.registry.get(submission.id) for submission in submissions]


def _how_to_query(fleet: Fleet, submission: Submission, is_up: bool) -> list[str]:
    body = json.dumps({"model": submission.name} | fleet.example(submission.id), ensure_ascii=False)
    url = fleet.service.url + TRAFFIC[str(submission.kind)].route
    port = fleet.service.settings.serve.port
    start = [] if is_up else [f"  seatrial up{f' serve.port={port}' * (port != Settings().serve.port)}"]
    query = f"  curl {url} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
    return ["To query it:" if is_up else "To serve and query it:", *start, query]
