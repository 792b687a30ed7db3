import gc
import os

# Before any import reads them: no test contacts anything beyond loopback, or touches the user's state.
os.environ |= {"HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true", "TRITON_INTERPRET": "1"}
for name in [name for name in os.environ if name.startswith(("SEATRIAL_", "RAY_"))]:
    del os.environ[name]

import hypothesis
import pytest

from apps import cli
from conf.load import load
from modeling.backends.cpu.backend import CpuBackend
from tests.support import (
    servers,
    tiny,
)
from tests.support.gateway import Gateway
from train.loop.step import Loop
from train.run.plan import (
    Plan,
    prepare_run,
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # each load of a model collects garbage, and would spend a third of a second on the imported modules


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def tickets(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "tickets.jsonl", tiny.TICKETS[:40])


@pytest.fixture(scope="session")
def start_loop(base, tickets):
    """The loop as a worker builds it, in this process."""

    def start(out, *overrides, recipe="decision"):
        defaults = ["train.steps=4", "train.batch_size=6", "chat.cache_mb=8"]
        if recipe not in ("flow", "fusion"):
            defaults.append(f"model.base={base}")
        if recipe == "decision":
            defaults.append(f"data.train={tickets}")
        run = prepare_run(load(recipe, [*defaults, f"out={out}", *overrides]))
        return Loop(run, Plan.from_json(run.read_plan()), out / "data", CpuBackend())

    return start


@pytest.fixture(scope="session")
def trained(start_loop, tmp_path_factory):
    """A finished run that has learned the tickets."""
    out = tmp_path_factory.mktemp("runs") / "run"
    data = tiny.write_rows(out.parent / "all.jsonl", tiny.TICKETS)
    settings = f"data.train={data}", "train.steps=150", "train.batch_size=16", "train.lr=5e-3"
    start_loop(out, *settings).train({"worker": "w"})
    return out


@pytest.fixture(scope="session")
def chatty(start_loop, tmp_path_factory):
    """A finished run that has learned the sample replies."""
    out = tmp_path_factory.mktemp("runs") / "sft"
    settings = "train.steps=120", "train.batch_size=8", "train.lr=1e-2", "model.full=true"
    start_loop(out, *settings, recipe="sft").train({"worker": "w"})
    return out


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as new_database:
        yield new_database


@pytest.fixture(scope="session")
def s3():
    with servers.s3() as bucket:
        yield bucket


@pytest.fixture
def gateway(trained):
    with Gateway(trained / "model").serving() as running:
        yield running


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr("apps.cluster.connection.prepare", lambda: None)  # it would change this process's environment
    monkeypatch.setattr("apps.cluster.connection._start", lambda *_, **__: pytest.fail("a cluster was started"))
    return lambda *arguments: cli._execute(list(map(str, arguments)))
