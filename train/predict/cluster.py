"""Answers rows on Ray Data, with a copy of the model in each worker."""

import itertools
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import ray

from conf.errors import CheckError, shortage
from modeling.backends import machine
from modeling.backends.placement import Placer
from modeling.kinds.lookup import kind_named
from train.predict.worker import Job, Outcome, Question, Worker

BLOCK_ROWS = 256


def usual_workers() -> int:
    return int(ray.cluster_resources().get("GPU", 0)) or len(_nodes())


def _nodes() -> list[float]:
    """Returns the CPUs of each node that has any."""
    return [cpus for node in ray.nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU"))]


class _Actor:
    def __init__(self, job: Job, neighbours: int) -> None:
        machine.claim(job.settings.engine.threads or max(1, machine.cores() // neighbours))
        self._worker = Worker(replace(job, source=job.open_model()))

    def __call__(self, block: Mapping[str, np.ndarray]) -> dict[str, list[str]]:
        return {"outcome": list(map(json.dumps, self._worker(list(map(json.loads, block["question"])))))}


def on_cluster(job: Job, workers: int, placer: Placer, questions: Iterable[Question]) -> Iterator[list[Outcome]]:
    """Yields the outcomes in order. The rows are staged on this node's disk, so that no process holds them all."""
    need = kind_named(job.kind).footprint(job.source).inference("a worker of predict")
    gpus = placer.reserve(replace(need, count=workers)) if placer.device_bytes() else 0
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        if not (files := list(_stage(iter(questions), Path(scratch)))):
            return
        answered = ray.data.read_parquet(files, override_num_blocks=len(files)).map_batches(
            _Actor,
            fn_constructor_args=(job, -(-workers // len(_nodes()))),
            batch_size=BLOCK_ROWS,
            compute=ray.data.ActorPoolStrategy(size=workers),
            num_cpus=0,  # as for replicas, the threads are divided by us
            num_gpus=gpus,
            scheduling_strategy="SPREAD",
        )
        try:
            for block in answered.iter_batches(batch_size=None):
                yield list(map(json.loads, block["outcome"]))
        except ray.exceptions.RayError as error:
            cause = shortage(error) or str(error).strip().splitlines()[-1]
            raise CheckError(f"A worker failed: {cause} The same command goes on from there.") from None


def _stage(questions: Iterator[Question], folder: Path) -> Iterator[str]:
    for number in itertools.count():
        if not (rows := list(map(json.dumps, itertools.islice(questions, BLOCK_ROWS)))):
            return
        pyarrow.parquet.write_table(pa.table({"question": rows}), path := folder / f"{number:09}.parquet")
        yield f"local://{path}"
