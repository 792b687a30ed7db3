"""A kind and a recipe from another package, on a real cluster. Its model is small, so it also exercises the fleet."""

import contextlib
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.serve.page.test_page import page  # noqa: F401
from tests.support import servers
from tests.support.command import BRIEF_CHECK, Seatrial

pytestmark = pytest.mark.slow
CAPACITY = 20  # requests a second: the toy sleeps for each


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).parents[1] / "plugin", folder / "source")
    install = [
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        f"--target={folder}/site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    seatrial = Seatrial(folder, PYTHONPATH=str(folder / "site"))
    base = "import pathlib; from parity.model import *; torch.manual_seed(0); write(Net(), {}, pathlib.Path('base'))"
    subprocess.run([sys.executable, "-c", base], cwd=folder, env=seatrial.environment, check=True)
    (folder / "bytes.csv").write_text("\n".join(["number", *map(str, range(256))]))
    with seatrial.up(*BRIEF_CHECK, "watch.period_s=null"):
        yield seatrial


@pytest.fixture(scope="module")
def run(service):
    return service("run", "parity", "model.base=base", "data.train=bytes.csv", *BRIEF_CHECK)


def ask(service, model, number=7):
    return service.http.post("/v1/parity", json={"model": model, "number": number})


@contextlib.contextmanager
def asking(service, model, clients):
    """Asks without a pause for the length of the block. The list then holds the replies."""
    replies, done = [], threading.Event()

    def client():
        while not done.is_set():
            replies.append(ask(service, model))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield replies
        finally:
            done.set()
    for future in running:
        future.result()


def test_it_is_trained_quantised_stressed_served_and_evaluated(service, run):
    assert run["metrics"]["before"]["accuracy"] < run["metrics"]["accuracy"] == 1
    bf16, fp4 = run["submissions"]
    assert (fp4["fidelity"]["agreement"], fp4["size_bytes"] < bf16["size_bytes"] / 2) == (1, True)
    for submission in (bf16, fp4):
        assert (submission["kind"], submission["status"], submission["quality"]) == (
            "parity",
            "deployed",
            {"accuracy": 1},
        )
        assert [ask(service, submission["id"], number).json()["odd"] for number in (6, 7)] == [False, True]
    assert ask(service, "parity", 256).json()["error"]["param"] == "number"
    assert service("eval", run["model"], "data.test=bytes.csv")["metrics"] == {"accuracy": 1}


def test_the_page_asks_it_with_its_own_form(service, run, page):  # noqa: F811
    page.goto(service.url)
    expect(page.locator("#state")).not_to_be_empty()
    page.locator("#state").fill("41")
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#answers")).to_contain_text("It is odd.")


def test_a_sweep_brackets_the_highest_rate_that_holds(service, run):
    settings = "sweep=true", "stress.rate=15", "slo.p50_ms=1000"
    sweep = service("stress", run["submissions"][0]["id"], *settings)["sweep"]
    passed, others = (
        [r["rate"] for r in sweep["rounds"] if (r["verdict"] == "pass") == side] for side in (True, False)
    )
    assert sweep["max_rate"] == max(passed) < min(others) <= 1.15 * max(passed)
    assert sweep["max_rate"] < 2 * CAPACITY


def test_a_replacement_takes_over_with_no_failed_request_and_grows_under_load(service, run):
    old, fp4 = (submission["id"] for submission in run["submissions"])
    rollout = {"rollout__replace": True, "rollout__steps": 2, "rollout__step_s": 1}
    with asking(service, "parity", clients=1) as replies:
        new = service.post(run["model"], "parity", serve__replicas="1-2", **rollout)
        assert service.settled(new).status == "deployed"
        assert service.settled(old, leaving="deployed").reason == f"Replaced by {new}."
        servers.eventually(lambda: service.registry.get(new).ramp == 1)
    assert {reply.status_code for reply in replies} == {200}
    assert (service.registry.get(fp4).status, len(service.replicas(new))) == ("deployed", 1)
    servers.eventually(lambda: not service.replicas(old))

    with asking(service, new, clients=16) as replies:
        servers.eventually(lambda: len(service.replicas(new)) == 2, 180)
    assert {reply.status_code for reply in replies} == {200}
