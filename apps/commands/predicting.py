"""`seatrial predict`, and the process behind `seatrial.load`."""

import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from apps.cluster import connection
from apps.commands.naming import named_model
from apps.result import Result
from conf.errors import CheckError, InputError
from conf.kinds import DEFAULT_KIND
from conf.schema import Settings
from modeling.backends import machine
from modeling.kinds.lookup import kind_of
from train.data.files import fetched
from train.evaluation.base import evaluator_of
from train.predict import job as labelling
from train.predict.output import check_output
from train.predict.worker import Job, Outcome, Question, Worker

log = logging.getLogger("seatrial")


def predict(model: str, file: str, out: str, settings: Settings) -> Result:
    if "://" in out:
        raise InputError(f"{out} is not valid: `predict` writes to a local file.")
    check_output(path := Path(out).expanduser().absolute())
    job = _job(model, settings)
    with fetched(file, settings.data.encoding) as data, contextlib.ExitStack() as stack:
        report = labelling.predict(job, data, path, functools.partial(_answer, job, stack))
    for error in report.errors:
        log.warning(error)
    failed = f" {report.failed:,} of them have no answer, and their `{report.columns[-1]}` says why." * (
        report.failed > 0
    )
    return Result(
        asdict(report), [f"{report.rows:,} rows are in {report.out}.{failed}"], int(report.failed == report.rows)
    )


def _job(model: str, settings: Settings) -> Job:
    open_model, settings = named_model(model, settings)
    source = open_model()
    return Job(source, open_model, kind_of(source, settings.kind, DEFAULT_KIND), settings)


def answer_lines(model: str, settings: Settings) -> Result:
    """Prints a line once the model is loaded, and then a line of answers for each line of rows."""
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever any library prints goes to standard error
    try:
        job = _job(model, settings)
        machine.claim(job.settings.engine.threads)
        labeller, worker = evaluator_of(job.kind).labeller(job.source, job.settings), Worker(job)
    except (InputError, CheckError) as error:
        print(json.dumps({"error": str(error)}), file=output, flush=True)
        return Result({}, [], 2 if isinstance(error, InputError) else 1)
    print(json.dumps({"kind": job.kind}), file=output, flush=True)
    for line in sys.stdin:
        first, rows = json.loads(line)
        questions = [labelling.question_of(labeller, row, number) for number, row in enumerate(rows, first)]
        print(json.dumps(worker(questions)), file=output, flush=True)
    return Result({}, [])


def _answer(job: Job, stack: contextlib.ExitStack, questions: Iterable[Question]) -> Iterator[list[Outcome]]:
    """Uses Ray Data where there is more to gain than this process has: several workers, or the cluster's GPU."""
    workers = job.settings.predict.workers
    if (workers or 1) > 1 or connection.has_address():
        from apps.commands.training import placer_for
        from train.predict import cluster

        stack.enter_context(connection.connected())
        workers, placer = workers or cluster.usual_workers(), placer_for(job.settings)
        if workers > 1 or placer.device_bytes():
            return cluster.on_cluster(job, workers, placer, questions)
    machine.claim(job.settings.engine.threads)
    return labelling.here(job, questions)
