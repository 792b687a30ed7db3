"""`seatrial run` and `seatrial submit`: a model's way into service."""

import contextlib
import functools
import json
import logging
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from apps.cluster import connection
from apps.commands import distilling, overview, serving, training
from apps.result import Result
from conf.body import Body
from conf.errors import InputError
from conf.progress import heartbeat
from conf.schema import Settings
from load_tests.inputs import check_sizes, read_inputs
from load_tests.traffic.base import traffic_of
from modeling.backends.placement import NoRoomError
from modeling.folder.gate_rows import GateRow
from modeling.folder.source import open_source
from modeling.kinds.chat.reward import with_located_reward
from quant.checkpoint import is_fp4
from registry.stores import Stores
from registry.submission import Status, Submission
from serve import service
from serve.control import pipeline
from serve.control.conversion import read_quality_data, served_kind
from serve.control.fleet import Fleet
from serve.gateway.kinds.base import defaults_of
from train.evaluation.base import sample_inputs
from train.launch import tracking, trainer
from train.recipes.base import recipe_named
from train.run.folder import MODEL, RunFolder
from train.run.plan import prepare_run

log = logging.getLogger("seatrial")


def run(settings: Settings) -> Result:
    stores = Stores.from_environment()
    tracking.check(settings)
    serving.check_address(settings)
    stores.registry()
    settings = serving.with_located_files(settings)
    _check_files(settings, recipe_named(settings.recipe).to_submit("model", settings)[1].kind)
    settings = training.with_trained_base(with_located_reward(settings))
    folder = prepare_run(settings)
    settings = replace(settings, name=settings.name or settings.recipe)
    precisions = ["bf16", "fp4"] if settings.precision in (None, "both") else [str(settings.precision)]
    with connection.connected() as lasting:
        if lasting and not service.current():
            service.check_address(settings.serve)
        trained = training.finish(folder, settings)
        fleet = service.join(stores, settings, supervised=lasting)
        model, settings = recipe_named(settings.recipe).to_submit(str(folder / MODEL), settings)
        if "fp4" in precisions and distilling.needs_run(settings):
            distiller = distilling.settings_of_run(model, None, str(settings.kind), settings, trains=True)
            distilled = training.finish(prepare_run(distiller), distiller)
            settings = settings.with_values({"quant.distilled": distilled.data["model"]})
        rows = None
        if settings.quality.data and "://" not in model:
            rows = read_quality_data(open_source(model), str(settings.kind), settings)
        submissions = _submit(fleet, model, precisions, settings, rows=rows)
        submissions = _with_quality(fleet, submissions, folder)
    deployed = [submission for submission in submissions if submission.status == Status.DEPLOYED]
    display = [*trained.display, overview.submissions_table(submissions), *overview.reasons(submissions)]
    if deployed:
        display += _how_to_query(fleet, deployed[0], lasting)
    data = {**trained.data, "submissions": [submission.to_json() for submission in submissions]}
    return Result(data, display, 0 if deployed == submissions else 1)


def submit(model: str, settings: Settings) -> Result:
    if settings.precision == "both":
        raise InputError("precision=both is not valid here: submit bf16 and fp4 one after the other.")
    serving.check_address(settings)
    settings = replace(
        serving.with_located_files(with_located_reward(settings)), name=settings.name or _name_for(model)
    )
    precision, inputs, rows = settings.precision or "bf16", None, None
    if "://" not in model:  # a remote folder is only opened on the cluster
        source = open_source(model, settings.model.revision)
        kind = served_kind(source, settings.kind)
        settings = replace(settings, kind=kind)
        precision = settings.precision or ("fp4" if is_fp4(source.network) else "bf16")
        inputs = sample_inputs(source, kind, settings) if settings.data.train else None
        _check_files(settings, kind)
        rows = read_quality_data(source, kind, settings)
        model = str(source.folder) if Path(model).expanduser().is_dir() or settings.model.revision else model
        if precision == "fp4":
            settings = distilling.with_run(model, source, kind, settings)
    with serving.fleet_for(settings) as fleet:
        [submission] = _submit(fleet, model, [precision], settings, inputs, rows)
    return overview.one(submission, submission.status == Status.DEPLOYED)


def _check_files(settings: Settings, kind: str | None) -> None:
    """Refuses what the checks at the end of the pipeline would, before anything slow."""
    if (name := settings.quality.data) and "://" not in name and not Path(name).exists():
        raise InputError(f"quality.data={name} is not valid: there is no such file.")
    if settings.stress.inputs:
        read_inputs(settings.stress.inputs, kind)
    if kind:
        check_sizes(kind, settings.stress)
        distilling.check(kind, settings)


def _name_for(model: str) -> str:
    """Returns a valid name, made of the last part of the model's path."""
    return re.sub(r"[^A-Za-z0-9]+", "-", Path(model).name).strip("-")[:63] or "model"


def _submit(
    fleet: Fleet,
    model: str,
    precisions: Sequence[str],
    settings: Settings,
    inputs: list[Body] | None = None,
    rows: list[GateRow] | None = None,
) -> list[Submission]:
    """Submits the model in each precision. All exist before any is deployed, so none rolls out against another."""
    with contextlib.ExitStack() as held:
        ids = []
        for precision in precisions:
            ids.append(id := fleet.create(model, precision, settings).id)
            held.enter_context(fleet.lock(id))
            fleet.registry.set_entry(pipeline.inputs_key(id), inputs)
            fleet.registry.set_entry(pipeline.gate_rows_key(id), rows or None)
        try:
            if len(ids) > 1:  # a conversion holds both precisions, so it may not fit beside a replica
                for id in ids:
                    pipeline.finish(fleet, id, is_command=True, deploy=False)
            return [pipeline.finish(fleet, id, is_command=True) for id in ids]
        except KeyboardInterrupt:
            for id in ids:
                if fleet.registry.move(id, Status.FAILED, "Its command was interrupted."):
                    fleet.clean_up(id)
            raise


def _with_quality(fleet: Fleet, submissions: list[Submission], run: RunFolder) -> list[Submission]:
    """Scores the very folders that are served, on the rows that scored the trained model."""
    stored = [s for s in submissions if s.status in (Status.DEPLOYED, Status.INACTIVE)]
    folders = [functools.partial(fleet.artifacts.fetch, s.id, str(s.artifact_hash)) for s in stored]
    try:
        with heartbeat("Scoring each precision"):
            scores = trainer.score(run, folders, submissions[0].settings.engine, fleet.placer)
    except NoRoomError as error:
        log.warning(f"The precisions were not scored. {error}")
        return submissions
    for submission, figures in zip(stored, scores, strict=True):
        fleet.registry.update(submission.id, figures={"quality": figures})
    return [fleet.registry.get(submission.id) for submission in submissions]


def _how_to_query(fleet: Fleet, submission: Submission, is_up: bool) -> list[str]:
    known = defaults_of(submission.id, submission.kind, fleet.artifacts)
    example = {field: value for field, value in fleet.example(submission.id).items() if field not in known}
    body = json.dumps({"model": submission.name, **example}, ensure_ascii=False)
    url = fleet.service.url + traffic_of(str(submission.kind)).route
    port = fleet.service.settings.serve.port
    query = f"  curl {url} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
    if is_up:
        return ["To query it:", query]
    start = "  seatrial up" if port == Settings().serve.port else f"  seatrial up serve.port={port}"
    return ["To serve and query it:", start, query]
