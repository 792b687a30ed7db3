"""One service for the whole module, on a real cluster, used as its users would."""

import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from load_tests.report import summarise
from tests.support import servers, tiny
from tests.support.command import BIN, BRIEF_CHECK, LOOSE_GATE, Seatrial

pytestmark = pytest.mark.slow


def add_the_users_own_files(folder):
    (folder / "conf").mkdir(parents=True)
    for name in ("train.py", "serve.py", "conf/__init__.py"):
        (folder / name).write_text("raise RuntimeError('one of the user\\'s own files was imported')")


@pytest.fixture(scope="module")
def service(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("a user's folder")
    add_the_users_own_files(folder)
    (environment := folder / "my env").symlink_to(BIN.parent)
    seatrial = Seatrial(folder, program=(environment / "bin/python", BIN / "seatrial"))
    with seatrial.up(
        *BRIEF_CHECK, "watch.period_s=null", "serve.gateways=2", f"serve.allowed_folders=[{base}]"
    ) as running:
        yield running


@pytest.fixture(scope="module")
def line(service, base, tickets):
    """`seatrial run`, as a Ray job. Its first worker is killed on the way."""
    ray = service("status")["ray"]
    settings = [f"model.base={base}", f"data.train={tickets}", "train.steps=40", "train.batch_size=6", "name=tickets"]
    settings += ["train.checkpoint_every=4", f"out={service.home}/runs/first", *BRIEF_CHECK, *LOOSE_GATE]
    command = [BIN / "ray", "job", "submit", "--address", ray["jobs_url"], "--working-dir", ".", "--"]
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": ray["token_file"]}
    add_the_users_own_files(project := service.folder / "project")
    with subprocess.Popen(
        [*command, "seatrial", "run", *settings], cwd=project, env=service.environment | token, stdout=subprocess.PIPE
    ) as job:
        run = service.home / "runs" / "first"
        servers.eventually(lambda: job.poll() is not None or any(run.glob("checkpoints/step-*")), 300)
        assert job.poll() is None, job.stdout.read().decode()
        worker = json.loads((run / "workers.jsonl").read_text())["pid"]
        next(process for process in service.processes() if process.pid == worker).kill()
        output = job.communicate(timeout=600)[0].decode()
    assert job.returncode == 0, output
    return run, {s["precision"]: s["id"] for s in service("status")["submissions"]}


def test_a_job_deploys_both_precisions_and_its_lost_worker_changes_nothing(service, line, start_loop, tmp_path):
    run, ids = line
    for id in ids.values():
        submission = service.http.get(f"/v1/submissions/{id}").json()
        assert (submission["status"], submission["stress"]["requests"]) == ("deployed", 20)
        assert [e["name"] for e in submission["events"] if e["seconds"]] == ["convert", "deploy", "stress"]
        assert service.ask(id).json()["x_submission"] == id
    assert (sorted(ids), service("audit", run)["attempts"]) == (["bf16", "fp4"], 2)
    start_loop(tmp_path / "unbroken", "train.steps=40").train({"worker": "w"})
    weights = [(folder / "model/adapter_model.safetensors").read_bytes() for folder in (run, tmp_path / "unbroken")]
    assert weights[0] == weights[1]


def test_the_protocols_own_checker_finds_no_fault(service, line):
    done = subprocess.run([BIN / "jevcompat", "test", service.url], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout


def test_chat_models_on_one_base_share_a_replica_stream_and_leave_one_by_one(service, base):
    settings = {"chat__share_base": True, "chat__cache_mb": 8, "stress__rate": 4}
    folders = [tiny.save_adapter(service.home / "runs" / f"adapter{seed}", base, seed) for seed in (1, 2)]
    first, second = (service.settled(service.post(folder, "bot", "chat", **settings)) for folder in folders)
    assert (first.status, second.status, len(first.figures["stress"]["ttft_ms"])) == ("deployed", "deployed", 12)
    assert (first.application, len(service.replicas(first.application))) == (second.application, 1)

    client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="none", max_retries=0)

    def stream(id, tokens=8):
        messages = [{"role": "user", "content": "Hello"}]
        return client.chat.completions.create(
            model=id, messages=messages, max_tokens=tokens, temperature=0, stream=True
        )

    def text(id):
        return "".join(chunk.choices[0].delta.content for chunk in stream(id))

    before = text(second.id)
    assert text(first.id) != before
    with stream(second.id, 900) as left:
        next(left)
    servers.eventually(lambda: 'status="499"' in service.http.get("/metrics").text, 30)

    service.http.post(f"/v1/submissions/{first.id}/teardown").raise_for_status()
    assert text("bot") == before
    service.http.post(f"/v1/submissions/{second.id}/teardown").raise_for_status()
    servers.eventually(lambda: not service.replicas(first.application), 30)


@pytest.mark.drill
def test_a_killed_gateway_fails_no_later_request_and_both_are_counted(service, line):
    id = line[1]["fp4"]

    def answered():
        families = text_string_to_metric_families(service.http.get("/metrics").text)
        wanted = {"submission": id, "traffic": "live", "status": "200"}.items()
        return sum(
            x.value
            for f in families
            for x in f.samples
            if x.name == "seatrial_requests_total" and wanted <= x.labels.items()
        )

    def ask_many():
        with ThreadPoolExecutor(6) as pool:
            return set(pool.map(lambda _: service.ask(id).status_code, range(60)))

    before, (victim, _) = answered(), service.processes("ServeReplica:seatrial-gateway")
    assert (ask_many(), [answered() - before for _ in range(6)]) == ({200}, [60] * 6)
    time.sleep(1.5)  # in which each has heard the other's counts
    victim.kill()
    assert (ask_many(), answered() - before) == ({200}, 120)
    assert service("stress", id)["stress"]["verdict"] == "pass"
    servers.eventually(lambda: len(service.processes("ServeReplica:seatrial-gateway")) == 2)


@pytest.mark.drill
def test_no_request_fails_while_submissions_come_and_go(service, line):
    run, ids = line
    broken = shutil.copytree(run / "model", service.home / "runs" / "broken")
    (broken / "joint_head.safetensors").write_bytes(b"cut short")
    with service.under_load("tickets") as samples:
        failed = service.settled(service.post(broken, "tickets"))
        assert (failed.status, "was altered" in failed.reason) == ("failed", True)

        slow = service("submit", run / "model", "name=tickets", *BRIEF_CHECK, "slo.p50_ms=0.1", status=1)
        refusal = service.ask(slow["id"])
        assert (slow["status"], refusal.status_code, "above slo.p50_ms=0.1" in refusal.text) == ("inactive", 409, True)
        assert service.replicas(slow["id"]) == []

        changes = (
            "slo.p50_ms=20000",
            "serve.replicas=2",
            "rollout.steps=1",
            "rollout.step_s=3600",
            "rollout.replace=true",
        )
        young = service("redeploy", slow["id"], *changes)["id"]
        assert service.http.get(f"/v1/submissions/{young}").json()["share"] == 0.25
        frozen, _ = service.replicas(young)
        frozen.suspend()
        assert {service.ask(young).status_code for _ in range(10)} == {200}  # its other replica answers
        frozen.kill()
        assert service("promote", young)["ramp"] == 1

        assert service("deactivate", ids["bf16"])["reason"] == f"Replaced by {young}."
        assert [service("teardown", young)["status"] for _ in range(2)] == ["torndown"] * 2
    assert (summarise(samples).errors, {s.model for s in samples}) == ({}, {young, *ids.values()})
    assert {path.name for path in (service.home / "artifacts").iterdir()} == set(ids.values())


@pytest.mark.drill
def test_after_a_kill_of_the_whole_cluster_all_comes_back_and_goes_on_being_watched(service, line):
    run, ids = line
    vote = {"request_id": service.ask(ids["fp4"]).json()["x_request_id"], "thumb": "up"}
    assert service.http.post("/v1/feedback", json=vote).status_code == 200
    pending = service.post(run / "model", "tickets", rollout__steps=1, rollout__step_s=1)
    servers.eventually(lambda: service.registry.events(pending)[-1].name == "deploy")
    events = service.registry.events(ids["fp4"])
    service.kill()

    service("up", f"serve.port={service.port}", "watch.period_s=3")
    assert service.ask("tickets").json()["x_submission"] == ids["fp4"]
    assert service.registry.events(ids["fp4"])[: len(events)] == events
    assert service.registry.tallies() == {"tickets": {(ids["fp4"], None): 1}}
    with service.under_load("tickets") as samples:
        assert service.settled(pending).status == "deployed"
        servers.eventually(lambda: service.registry.get(pending).ramp == 1)
        servers.eventually(lambda: service.registry.get(ids["fp4"]).figures["stress"]["origin"] == "schedule")
    assert summarise(samples).errors == {}
