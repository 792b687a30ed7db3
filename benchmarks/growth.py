"""`python -m benchmarks.growth TABLE`: time and peak memory at a usual size and at ten times it, in new processes."""

import asyncio
import csv
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks.loops import opened
from benchmarks.timing import medians, seconds
from conf.body import Body
from conf.load import load
from modeling.backends.select import default_backend
from modeling.kinds.decision.model import DecisionModel
from modeling.kinds.request import Piece
from modeling.kinds.samples import PROSE
from registry.store import Registry
from registry.submission import Status
from serve.control.hosting import Hosting
from serve.control.placement import GpuPlacer
from serve.policy.routing import Routes
from serve.replica.runner import runner_for

WORDS = PROSE.read_text().split() * 3


def rows(table: str, count: int) -> float:
    """Reading, staging and two steps."""

    def train(path: str) -> None:
        with opened("decision", f"data.train={path}") as loop:
            loop.step()
            loop.step()

    with Path(table).open(newline="") as source, tempfile.NamedTemporaryFile("w", suffix=".csv", newline="") as copy:
        header, *records = csv.reader(source)
        csv.writer(copy).writerows([header, *(records[7919 * index % len(records)] for index in range(count))])
        copy.flush()
        return seconds(lambda: train(copy.name))


def _answer(requests: int = 1, words: int = 20, options: int = 4) -> float:
    """Through a replica's batcher, with no cache."""

    def body(index: int) -> Body:
        criteria = {f"{WORDS[option]} {option}": None for option in range(options)}
        question = {"type": "choice", "instructions": "What is it about?", "criteria": criteria}
        return {"state": " ".join(WORDS[index : index + words]), "questions": {"topic": question}}

    async def ask(model: DecisionModel, count: int) -> None:
        host = runner_for(model, model.backbone.backend.batch_tokens, compute)
        assert all(
            isinstance(reply, Piece) for reply in await asyncio.gather(*(host.infer(body(i)) for i in range(count)))
        )

    with opened("decision") as loop, ThreadPoolExecutor(1) as compute:
        loop.recipe.eval().model.backbone.accelerate(load(None, ["engine.prefix_cache_mb=0"]).engine)
        return medians({0: lambda: asyncio.run(ask(loop.recipe.model, requests))}, 1)[0]


def words_of_a_state(_: str, count: int) -> float:
    return _answer(words=count)


def options(_: str, count: int) -> float:
    return _answer(options=count)


def concurrent_requests(_: str, count: int) -> float:
    return _answer(requests=count)


def stored_submissions(_: str, count: int) -> float:
    """What the gateway, the supervisor and `seatrial status` each read. Ten are deployed."""
    with tempfile.TemporaryDirectory() as home:
        registry, settings = Registry(f"sqlite:///{home}/registry.db"), load(None, ["kind=decision"])
        for index in range(count):
            id = registry.create("model", f"name{index % 50}", "fp4", settings).id
            registry.move(id, Status.DEPLOYED if index < 10 else Status.INACTIVE, "For a benchmark.")

        def read() -> None:
            Routes(deployed := registry.find([Status.DEPLOYED]), None)
            Hosting(registry, home, GpuPlacer(lambda: registry, 1)).release(deployed[0])
            [submission.to_json() for submission in registry.find()]

        return medians({0: read}, 5)[0]


def _measured(case: Callable[[str, int], float], table: str, size: int) -> tuple[float, float]:
    return case(table, size), max(default_backend().peak_memory().values()) / 2**20


def main(table: str) -> None:
    sizes = {rows: 5000, words_of_a_state: 300, options: 25, concurrent_requests: 8, stored_submissions: 200}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for case, size in sizes.items():
            (time, memory), (long, much) = (fresh.submit(_measured, case, table, n).result() for n in (size, 10 * size))
            print(
                f"{case.__name__.replace('_', ' ')}, {size:,} and {10 * size:,}: {time:.3g} and {long:.3g} s "
                f"({long / time:.1f}x); {memory:,.0f} and {much:,.0f} MiB ({much / memory:.2f}x)",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
