"""The training loop as a worker builds it, in this process."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conf.load import load
from modeling.backends import machine
from modeling.backends.select import default_backend
from train.loop.step import Loop
from train.run.folder import DATA, PLAN
from train.run.plan import Plan, prepare_run


@contextmanager
def opened(recipe: str, *overrides: str) -> Iterator[Loop]:
    machine.claim()
    with tempfile.TemporaryDirectory() as out:
        run = prepare_run(load(recipe, [*overrides, f"out={out}"]))
        yield Loop(run, Plan.from_json(run.read(PLAN)), Path(out) / DATA, default_backend())
