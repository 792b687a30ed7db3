"""Follows a run's metrics from the driver: a progress bar, and the curves for TensorBoard."""

import json
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from tensorboardX import SummaryWriter

from train.run.folder import METRICS, TENSORBOARD, WORKERS, RunFolder
from train.run.records import MetricsRow

POLL_S = 0.5
LOG_EVERY_S = 20  # where standard error is no terminal


class _Tail:
    """Reads the rows of metrics.jsonl that are new since the last call. A new attempt rewrites the file."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._offset, self._attempts = run, 0, 0

    def __call__(self) -> list[MetricsRow]:
        if (attempts := len(self._run.read_log(WORKERS))) != self._attempts:
            self._attempts, self._offset = attempts, 0
        try:
            with (self._run / METRICS).open("rb") as file:
                file.seek(self._offset)
                lines = file.read().split(b"\n")[:-1]
            rows = [json.loads(line) for line in lines]
        except (OSError, ValueError):  # not there yet, or rewritten under us
            return []
        self._offset += sum(len(line) + 1 for line in lines)
        return rows


def _silent_phase(run: RunFolder, recent: deque[MetricsRow], steps: int) -> str:
    if not recent:
        return "preparing and measuring the untrained model" if run.read_log(WORKERS) else "starting the workers"
    step = recent[-1]["global_step"]
    return "measuring and saving the model" if step == steps else f"working after step {step}"


@contextmanager
def following(run: RunFolder, steps: int) -> Iterator[None]:
    console, done, tail = Console(stderr=True), threading.Event(), _Tail(run)
    columns = TextColumn("train"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, disable=not console.is_terminal)
    task = bar.add_task("starting the workers", total=steps)

    def follow(curves: SummaryWriter) -> None:
        recent: deque[MetricsRow] = deque(maxlen=20)
        logged, heard, drawn, finished = 0.0, 0.0, 0, False
        while not finished:
            finished = done.wait(POLL_S)
            for row in (rows := tail()):
                recent.append(row)
                if row["global_step"] > drawn:
                    drawn = int(row["global_step"])
                    for key in row.keys() - {"global_step"}:
                        curves.add_scalar(key, row[key], drawn)
            if not rows:
                if bar.disable and not finished and time.monotonic() - heard > LOG_EVERY_S:
                    console.print(f"train: {_silent_phase(run, recent, steps)}", highlight=False)
                    heard = time.monotonic()
                continue
            heard = time.monotonic()
            step, loss = recent[-1]["global_step"], recent[-1]["loss"]
            left = timedelta(seconds=round((steps - step) * statistics.fmean(row["seconds"] for row in recent)))
            bar.update(task, completed=step, description=f"loss {loss:.3f}, {left} left")
            if bar.disable and (step == steps or time.monotonic() - logged > LOG_EVERY_S):
                console.print(f"train {step}/{steps}: loss {loss:.3f}, {left} left", highlight=False)
                logged = time.monotonic()

    with run.new_folder(TENSORBOARD) as folder, SummaryWriter(str(folder), flush_secs=10) as curves, bar:
        thread = threading.Thread(target=follow, args=[curves])
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
