"""A kind and a recipe from another package, on a real cluster. Its model is small, so it also exercises the fleet."""

import contextlib
import itertools
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.serve.page.test_page import page  # noqa: F401
from tests.support import servers
from tests.support.command import BRIEF_CHECK, Seatrial

pytestmark = pytest.mark.slow
CAPACITY = 20  # requests a second: the toy sleeps for each
CHECK = *BRIEF_CHECK, "stress.warmup=1", "slo.p50_ms=4000"
ROLLED_BACK_S, LONGEST_REPLY_S = 30, 10  # promises to users; on an idle machine these take about 8 and 5 seconds


@pytest.fixture(scope="module")
def webhook():
    with servers.webhook() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def service(tmp_path_factory, webhook):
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
    with seatrial.up(
        *CHECK, "watch.period_s=null", f"watch.webhook={webhook.url}", f"serve.allowed_folders=[{folder}]"
    ):
        yield seatrial


@pytest.fixture(scope="module")
def run(service):
    return service("run", "parity", "model.base=base", "data.train=bytes.csv", "data.holdout=0.2", *CHECK)


def ask(service, model, number=7, **more):
    return service.http.post("/v1/parity", json={"model": model, "number": number, **more})


@contextlib.contextmanager
def asking(service, model, clients, pause_s=0):
    """Asks again and again for the length of the block. The list then holds the replies."""
    replies, done = [], threading.Event()

    def client():
        while not done.wait(pause_s):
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


@pytest.fixture(scope="module")
def successor(service, run):
    """Replaces the run's BF16 submission under traffic. Yields its id, and the replies that clients got meanwhile."""
    rollout = {"rollout__replace": True, "rollout__steps": 2, "rollout__step_s": 1}
    with asking(service, "parity", clients=1, pause_s=0.1) as replies:
        new = service.post(run["model"], "parity", serve__replicas="1-2", **rollout)
        assert service.settled(new).status == "deployed"
        servers.eventually(lambda: service.registry.get(new).ramp == 1)
    return new, replies


@pytest.fixture(scope="module")
def rolled_back(service, run, successor):
    with asking(service, "parity", clients=2, pause_s=0.1) as replies:
        restored = service("rollback", "parity")
    return restored, replies


def test_a_replacement_takes_over_with_no_failed_request_and_grows_under_load(service, run, successor):
    (new, replies), (old, fp4) = successor, (submission["id"] for submission in run["submissions"])
    assert service.registry.get(old).reason == f"Replaced by {new}."
    assert {reply.status_code for reply in replies} == {200}
    gate = service.registry.get(new).figures["quality_gate"]
    assert (gate["verdict"], gate["incumbent"], gate["score"], gate["incumbent_score"]) == ("pass", old, 1, 1)
    assert (service.registry.get(fp4).status, len(service.replicas(new))) == ("deployed", 1)
    servers.eventually(lambda: not service.replicas(old))

    with asking(service, new, clients=16) as replies:
        servers.eventually(lambda: len(service.replicas(new)) == 2, 180)
    assert {reply.status_code for reply in replies} == {200}


def test_a_rollback_under_traffic_starts_the_old_one_first_and_loses_no_request(service, run, successor, rolled_back):
    (restored, replies), new = rolled_back, service.registry.get(successor[0])
    assert (restored["id"], restored["status"], new.status) == (run["submissions"][0]["id"], "deployed", "inactive")
    assert restored["changed_at"] <= new.changed_at
    assert {reply.status_code for reply in replies} == {200}
    assert service.registry.get(run["submissions"][1]["id"]).status == "deployed"


def test_a_worse_model_stays_out_and_the_webhook_hears_why(service, run, webhook):
    worse = service.settled(service.post(service.folder / "base", "parity", "parity", rollout__replace=True))
    assert (worse.status, worse.reason.startswith("Failed its quality gate: its accuracy is 0.")) == ("inactive", True)
    [heard] = servers.eventually(lambda: [body for body in webhook.heard if worse.reason in body["text"]])
    assert (heard["submission"], heard["event"]["figures"]["incumbent_score"]) == (worse.id, 1)


def kill_each_replica(service, id):
    for replica in service.replicas(id):
        replica.kill()


def freeze_each_replica(service, id):
    for replica in service.replicas(id):
        replica.suspend()


def start_canary(service, id):
    rollout = {"rollout__steps": 1, "rollout__step_s": 3600, "quality__max_drop": None}
    assert service.act(id, "redeploy", serve__replicas="1", **rollout)["ramp"] == 0.5


@pytest.mark.drill
@pytest.mark.parametrize("harm", [kill_each_replica, freeze_each_replica])
def test_a_broken_canary_is_rolled_back_and_no_client_notices(service, successor, rolled_back, webhook, harm):
    start_canary(service, canary := successor[0])
    with asking(service, "parity", clients=3, pause_s=0.2) as replies:
        servers.eventually(lambda: any(reply.headers["x-seatrial-submission"] == canary for reply in replies))
        harmed_at = time.time()
        harm(service, canary)
        ended = service.settled(canary, leaving="deployed")
    assert (ended.reason.startswith("Rolled back"), ended.changed_at - harmed_at < ROLLED_BACK_S) == (True, True)
    assert {reply.status_code for reply in replies} == {200}
    assert max(reply.elapsed.total_seconds() for reply in replies) < LONGEST_REPLY_S
    servers.eventually(
        lambda: any(body["event"]["time"] > harmed_at and "Rolled back" in body["text"] for body in webhook.heard)
    )
    servers.eventually(lambda: not service.replicas(canary))


@pytest.mark.drill
def test_a_canary_that_is_slow_by_itself_is_deactivated_on_locusts_percentiles(service, successor, rolled_back):
    start_canary(service, canary := successor[0])
    assert service("pause", canary)["is_paused"]
    (service.home / f"slow-{service.replicas(canary)[0].pid}").touch()
    checks = [service.act(canary, "stress") for _ in range(2)]
    assert [(check["status"], check["stress"]["verdict"]) for check in checks] == [
        ("deployed", "fail"),
        ("inactive", "fail"),
    ]
    assert ("above slo.p50_ms=4000" in checks[1]["reason"], "control" in checks[1]["stress"]) == (True, True)


@pytest.mark.drill
def test_two_minutes_at_three_times_capacity_deactivate_nothing(service, run, rolled_back, webhook):
    ids, work = [submission["id"] for submission in run["submissions"]], 8
    rate, verdicts = 3 * len(ids) * CAPACITY // work, []

    def check_again_and_again():
        servers.eventually(lambda: len(replies) > 15 * rate)  # the queues are full by then
        for id in itertools.takewhile(lambda _: len(replies) < 95 * rate, itertools.cycle(sorted(ids * 2))):
            verdicts.append(service.act(id, "stress", stress__warmup=0)["stress"]["verdict"])

    with ThreadPoolExecutor(90) as pool:
        replies, started = [], time.monotonic()
        checking = pool.submit(check_again_and_again)
        for index in range(120 * rate):
            time.sleep(max(0, started + index / rate - time.monotonic()))
            replies.append(pool.submit(ask, service, "parity", work=work))
        flags = [set(service.registry.get(id).flags) for id in ids]
    checking.result()
    assert {reply.result().status_code for reply in replies} == {200, 429}
    assert [(service.registry.get(id).status, service.registry.get(id).strikes) for id in ids] == [("deployed", 0)] * 2
    assert (verdicts[:2], all("overloaded" in found for found in flags)) == (["inconclusive"] * 2, True)
    assert any("It is overloaded" in body["text"] for body in webhook.heard)


@pytest.mark.extended
def test_a_worker_that_runs_out_of_memory_alone_ends_the_run(service):
    failure = service("train", "parity", "model.base=base", "data.train=bytes.csv", "train.workers=2", status=1)
    assert "too little memory" in failure["error"]
