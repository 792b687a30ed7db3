"""Runs the loop on Ray Train, and checks what it left."""

import logging
import math
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict, TypeVar

import psutil
import pyarrow.fs
import ray
import ray.train
import ray.train.torch
import torch

from conf.errors import CheckError, InputError, shortage
from conf.home import home
from conf.logs import keep_log
from conf.progress import heartbeat
from conf.schema import EngineSettings
from modeling.backends import machine
from modeling.backends.placement import Placer
from modeling.backends.select import default_backend
from modeling.export.reload import check_reload
from modeling.folder.source import stored_source
from modeling.kinds.lookup import kind_of, load_model
from train import distributed
from train.launch import sizing, tracking
from train.launch.progress import following
from train.loop.step import Loop
from train.recipes.base import recipe_named
from train.run import folder as files
from train.run.audit import audit
from train.run.folder import RunFolder
from train.run.lock import only_trainer
from train.run.plan import Plan
from train.run.records import RunResult, Worker

log = logging.getLogger("seatrial")

START_ATTEMPT_S = 60  # how long Ray Train waits for its workers before it tries again

T = TypeVar("T")


class WorkConfig(TypedDict):
    run: str
    pause_at: int | None


def train(run: RunFolder, placer: Placer) -> RunResult:
    """Finishes the run, from wherever it stands. Returns its result."""
    with only_trainer(run), tracking.reporting(run):
        if not run.read(files.RESULT):
            fit(run, placer)
        if problems := audit(run).problems:
            raise CheckError(f"The run in {run.location} failed its audit. {problems[0]}")
        gpus = sizing.reserve_inference(Plan.from_json(run.read(files.PLAN)), "the reload check", placer)
        trained = RunResult.from_json(run.read(files.RESULT))
        with heartbeat("Reloading the saved model"):
            difference = _in_fresh_process(lambda: _reload(run, trained.activations), gpus)
        result = replace(trained, reload_difference=difference)
        run.write(files.RESULT, result.to_json())
    return result


def fit(run: RunFolder, placer: Placer, pause_at: int | None = None) -> None:
    plan, gpus = sizing.reserve_workers(run, placer)
    settings, cpus = plan.settings.train, ray.cluster_resources().get("CPU", 0)
    if not gpus and settings.workers > cpus:
        raise InputError(f"train.workers={settings.workers}, but the cluster has {cpus:g} CPUs.")
    (run / files.ERROR).unlink(missing_ok=True)
    scratch = run / f".ray-{uuid.uuid4().hex[:8]}"  # Ray's own bookkeeping; the checkpoints are ours
    remote = None if run.is_local else pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(scratch.fs))
    start_attempts = math.ceil(plan.settings.serve.start_timeout_s / START_ATTEMPT_S)  # Ray would try for ever
    trainer = ray.train.torch.TorchTrainer(
        _work,
        train_loop_config=WorkConfig(run=run.location, pause_at=pause_at),
        scaling_config=ray.train.ScalingConfig(
            num_workers=settings.workers, use_gpu=bool(gpus), resources_per_worker={"GPU": gpus} if gpus else None
        ),
        torch_config=ray.train.torch.TorchConfig(backend=_collectives(gpus)),
        run_config=ray.train.RunConfig(
            name=scratch.name,
            storage_path=scratch.parent.path,
            storage_filesystem=remote,
            failure_config=ray.train.FailureConfig(settings.max_failures, controller_failure_limit=start_attempts),
        ),
    )
    try:
        with following(run, plan.steps):
            off_the_main_thread(trainer.fit)
    except ray.train.TrainingFailedError as error:
        if not run.read(files.ERROR):
            if not (cause := shortage(error)):
                log.error(error)
            raise CheckError(
                f"{cause or 'Training failed.'} The same command resumes from {run / files.CHECKPOINTS}."
            ) from None
    finally:
        for leftover in (run / "").glob(".ray-*"):
            leftover.fs.rm(leftover.path, recursive=True)
    if failure := run.read(files.ERROR):
        raise (InputError if failure["bad_input"] else CheckError)(failure["message"])


def _collectives(gpus: float) -> str:
    """Picks NCCL or Gloo.

    Ray would take NCCL wherever it counts a GPU. All nodes run one build of torch, which may have none.
    """
    return "nccl" if gpus and torch.distributed.is_nccl_available() else "gloo"


def off_the_main_thread(work: Callable[[], T]) -> T:
    """Runs `work` on another thread. On the main one, Ray Train would take over Ctrl-C and report it as a failure."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result()


def _work(config: WorkConfig) -> None:
    run, context = RunFolder(config["run"]), ray.get_runtime_context()
    if not (stored := run.read_plan()):
        raise InputError(f"A worker cannot see {run.location}: set out to a shared folder or an s3:// URL.")
    if run.read(files.ERROR):  # Ray Train has replaced the workers after `_give_up`
        return
    keep_log(home(), "trainer")
    machine.claim(max(1, machine.cores() // ray.train.get_context().get_local_world_size()))
    worker: Worker = {
        "worker": context.get_worker_id(),
        "actor_id": context.get_actor_id(),
        "node_id": context.get_node_id(),
        "job_id": context.get_job_id(),
        "pid": os.getpid(),
        "start_time": datetime.fromtimestamp(psutil.Process().create_time(), UTC).isoformat(),
    }
    try:
        with run.local(files.DATA) as data:
            Loop(run, Plan.from_json(stored), data, default_backend()).train(worker, config["pause_at"])
    except (InputError, CheckError) as error:  # a new worker would only meet the same
        _give_up(run, str(error), is_bad_input=isinstance(error, InputError))
    except Exception as error:
        if not (message := shortage(error)):
            log.exception(f"A worker of {run.location} failed.")
            raise
        _give_up(run, message, is_bad_input=False)


def _give_up(run: RunFolder, message: str, is_bad_input: bool) -> None:
    """Records why the run cannot go on. On a full disk this raises, and `fit` sees why.

    The other workers may be waiting for this one in a collective. Ray Train only ends them if it fails.
    """
    run.write(files.ERROR, {"message": message, "bad_input": is_bad_input})
    if distributed.workers() > 1:
        raise CheckError(message)


def score(
    run: RunFolder, exports: Sequence[Callable[[], Path]], engine: EngineSettings, placer: Placer
) -> list[dict[str, float]]:
    """Returns the run's final figures again, for exports of its model. Each callable gives its folder on any node."""

    def work(fetch: Callable[[], Path]) -> dict[str, float]:
        plan = Plan.from_json(run.read(files.PLAN))
        source = stored_source(fetch())
        if kind_of(source, None) != (recipe := recipe_named(plan.settings.recipe)).kind:
            return {}
        model = load_model(source, recipe.kind, engine)
        with run.local(files.DATA) as data:
            rows = plan.splits(data)
            return recipe.score(model, rows.get("test") or rows["validation"], plan.settings)

    gpus = sizing.reserve_inference(Plan.from_json(run.read(files.PLAN)), "scoring", placer)
    if run.is_local and not gpus:
        machine.claim()
        return list(map(work, exports))
    return _in_fresh_process(lambda: list(map(work, exports)), gpus)


def _reload(run: RunFolder, activations: str) -> float:
    with run.local(files.MODEL) as folder:
        try:
            return check_reload(folder, activations)
        except InputError as error:
            raise CheckError(f"The saved model does not reload. {error}") from None


def _in_fresh_process(work: Callable[[], T], gpus: float) -> T:
    @ray.remote(max_calls=1, num_cpus=0, num_gpus=gpus, scheduling_strategy="DEFAULT")  # not a trial's own resources
    def task() -> T:
        machine.claim()
        return work()

    try:
        return ray.get(task.remote())
    except (CheckError, InputError) as error:
        raise getattr(error, "cause", error) from None  # without the traceback that Ray adds
