import asyncio
import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import sqlalchemy
import typesafe_sdk
import zstandard

from conf.errors import InputError
from conf.schema import ServeSettings
from registry.submission import Status
from serve.gateway import wire
from serve.gateway.dispatch import ReplicaLostError
from serve.service import check_address
from tests.support import servers, tiny
from tests.support.gateway import Gateway

REQUEST = tiny.REQUESTS[0]


def ask(gateway, model="tickets", **options):
    return gateway.http.post("/v1/systemone", json=REQUEST | {"model": model}, **options)


@pytest.mark.parametrize(("repeats", "encoding"), [(1, "identity"), (20, "zstd")])
def test_the_unmodified_sdk_gets_the_models_answers(gateway, repeats, encoding, monkeypatch):
    monkeypatch.setattr(wire, "_decompress", decompress := mock.Mock(wraps=wire._decompress))
    gateway.add()
    body = REQUEST | {"state": "My parcel is a week late, and nobody answers my calls. " * repeats}
    [expected] = gateway.model.run([gateway.model.encode(body)])
    with typesafe_sdk.TypeSafeClient(api_key="any", base_url=gateway.url) as client:
        reply = client.system_one(**body)
        assert "tickets" in [model.name for model in client.models.list().models]
    assert json.loads(reply.model_dump_json())["answers"] == {
        name: {key: value for key, value in answer.items() if not key.startswith("x_")}  # the SDK drops those
        for name, answer in expected.answers.items()
    }
    assert decompress.call_args.args[1] == encoding


@pytest.mark.parametrize(
    ("content", "encoding", "status"),
    [
        (b"{", "identity", 422),
        (b'{"state": "x", "model": "jev-latest"}', "identity", 422),
        (b'{"state": "x", "questions": {"q": {"type": "box"}}}', "identity", 422),
        (b'{"state": "\\ud800", "questions": {"q": {"type": "noul"}}}', "identity", 422),
        (b"[" * 100_000, "identity", 422),
        (b'{"questions": {"q": {"type": "noul"}}, "state": ' + b"[" * 40 + b"]" * 40 + b"}", "identity", 422),
        (json.dumps({"state": "", "questions": {i: {"type": "noul"} for i in range(401)}}), "identity", 422),
        (json.dumps(REQUEST | {"state": "long " * 2000}), "identity", 413),
        (b" " * (3 << 20), "identity", 413),
        (zstandard.compress(b" " * (64 << 20)), "zstd", 413),
        (gzip.compress(b" " * (8 << 20), mtime=0), "gzip", 413),
        (b"not compressed", "zstd", 400),
        (b"{}", "br", 415),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_is_refused_and_harms_nothing(gateway, content, encoding, status):
    gateway.add()
    reply = gateway.http.post("/v1/systemone", content=content, headers={"Content-Encoding": encoding})
    assert (reply.status_code, bool(reply.json()["detail"])) == (status, True)
    assert ask(gateway).status_code == 200


def test_only_deployed_submissions_get_traffic_and_the_others_say_why(gateway):
    live, inactive, pending = (gateway.add(status=s) for s in (Status.DEPLOYED, Status.INACTIVE, Status.PENDING))
    assert {ask(gateway).json()["x_submission"] for _ in range(10)} == {live}
    assert "The test made it inactive." in ask(gateway, inactive).json()["detail"]["message"]
    assert [ask(gateway, model).status_code for model in (inactive, pending, "other")] == [409, 409, 404]
    assert ask(gateway, pending, headers={"x-seatrial-check": "a guess"}).status_code == 409
    assert ask(gateway, pending, headers={"x-seatrial-check": gateway.registry.secret()}).status_code == 200


def test_a_user_stays_with_one_submission(gateway):
    ids = {gateway.add(), gateway.add()}
    seen = [
        {ask(gateway, headers={"x-seatrial-user": f"u{user}"}).json()["x_submission"] for _ in range(2)}
        for user in range(24)
    ]
    assert {len(own) for own in seen} == {1}
    assert set().union(*seen) == ids


@pytest.mark.parametrize("fault", [ReplicaLostError, RuntimeError])
def test_another_submission_of_the_name_answers_for_one_that_breaks(gateway, fault):
    good, bad = gateway.add(), gateway.add()

    async def break_one(id):
        if id == bad:
            raise fault

    gateway.before_answer = break_one
    assert {ask(gateway).json()["x_submission"] for _ in range(12)} == {good}
    assert ask(gateway, bad).status_code in (500, 503)


def test_a_full_queue_answers_429_and_then_recovers(gateway):
    id, release = gateway.add("tickets", "serve.queue=2"), threading.Event()
    gateway.before_answer = lambda _: asyncio.to_thread(release.wait, 60)
    with ThreadPoolExecutor(3) as pool:
        held = [pool.submit(ask, gateway) for _ in range(2)]
        servers.eventually(lambda: gateway.dispatcher.monitor.in_flight(id)[False] == 2)
        refused = ask(gateway)
        check = pool.submit(ask, gateway, headers={"x-seatrial-check": gateway.registry.secret()})
        servers.eventually(lambda: gateway.dispatcher.monitor.in_flight(id)[True])
        assert gateway.metric("seatrial_queue_depth") == 2
        release.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert [reply.result().status_code for reply in held] + [ask(gateway).status_code] == [200] * 3
    counts = [gateway.metric("seatrial_requests_total", status=status, traffic="live") for status in ("200", "429")]
    assert (counts, check.result().status_code, gateway.metric("seatrial_requests_total", traffic="check")) == (
        [3, 1],
        200,
        1,
    )


def test_another_submission_of_the_name_answers_for_one_whose_queue_is_full(gateway):
    free, full = gateway.add(), gateway.add("tickets", "serve.queue=1")
    assert ask(gateway, full).status_code == 200
    gateway.dispatcher.monitor.in_flight(full)[False] = 1
    assert {ask(gateway).json()["x_submission"] for _ in range(12)} == {free}
    assert gateway.metric("seatrial_requests_total", status="429") == 0  # no client got one


def test_a_request_that_a_frozen_replica_holds_goes_to_another_or_gets_a_503(gateway, monkeypatch):
    monkeypatch.setattr("serve.gateway.monitor.PROBE_S", 0.05)
    gateway.frozen.add(stuck := gateway.add())
    gateway.before_answer = lambda id: asyncio.sleep(3600 * (id == stuck))
    refusal, other = ask(gateway), gateway.add()
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
    assert {ask(gateway).json()["x_submission"] for _ in range(8)} == {other}
    assert [gateway.metric("seatrial_live", submission=id) for id in (stuck, other)] == [0, 1]


def test_metrics_have_tokens_and_the_status_of_an_inactive_submission(gateway):
    id = gateway.add()
    tokens = sum(ask(gateway).json()["usage"]["input_tokens"] for _ in range(2))
    gateway.http.post(f"/v1/submissions/{id}/deactivate")
    assert [gateway.metric("seatrial_status", status=status) for status in ("deployed", "inactive")] == [0, 1]
    assert gateway.metric("seatrial_tokens_total", direction="input") == tokens
    gateway.http.post(f"/v1/submissions/{id}/teardown")
    assert id not in gateway.http.get("/metrics").text


def test_a_submission_whose_artifacts_are_gone_shows_its_status_and_the_cause(gateway, home):
    id = gateway.add()
    for moved, cause in (
        (home / "artifacts" / id, "seatrial.json is missing"),
        (home / "artifacts", "storage is away"),
    ):
        moved.rename(moved.with_name("elsewhere"))
        found = gateway.http.get(f"/v1/submissions/{id}").json()
        assert (found["status"], found["example"], cause in found["artifact_error"]) == ("deployed", None, True)


def test_while_the_database_is_away_requests_are_answered_and_the_rest_get_a_503(gateway, monkeypatch):
    def away(*_, **__):
        raise sqlalchemy.exc.OperationalError("", None, OSError("Away."))

    gateway.add()
    monkeypatch.setattr(gateway.registry.engine, "connect", away)
    others = ask(gateway, "other"), gateway.http.get("/v1/submissions"), gateway.http.get("/metrics")
    assert [reply.status_code for reply in (ask(gateway), *others)] == [200, 503, 503, 200]


def test_rollouts_have_their_routes(gateway):
    old, new = gateway.add(), gateway.add("tickets", "rollout.replace=true")
    gateway.registry.update(new, ramp=0.25)
    replies = [gateway.http.post(f"/v1/submissions/{new}/{action}").json() for action in ("pause", "resume", "promote")]
    assert [(reply["is_paused"], reply["share"]) for reply in replies] == [(True, 0.25), (False, 0.25), (False, 1)]
    first, second, unknown = (gateway.http.post(f"/v1/models/{name}/rollback") for name in ("tickets", "tickets", "x"))
    assert (first.json()["id"], ask(gateway).json()["x_submission"]) == (old, old)
    assert (second.status_code, unknown.status_code) == (409, 404)


def test_votes_reach_the_leaderboard_and_forged_ones_do_not(gateway):
    a, b = gateway.add(), gateway.add()

    def vote(**body):
        return gateway.http.post("/v1/feedback", json=body).status_code

    first, second = (ask(gateway, id).json()["x_request_id"] for id in (a, b))
    assert [vote(winner=first, loser=second) for _ in range(2)] + [vote(request_id=second, thumb="down")] == [200] * 3
    assert vote(request_id=first.replace(a, b), thumb="up") == 404
    assert [vote(winner=first, loser=first), vote(request_id=first)] == [422, 422]
    rows = gateway.http.get("/v1/leaderboard").json()["names"]["tickets"]
    assert [(row["id"], row["votes"]) for row in rows] == [(a, 1), (b, 2)]


def hand_in(gateway, id, latency_ms):
    reply = gateway.http.post(f"/v1/submissions/{id}/checks", json={"samples": [{"latency_ms": latency_ms}] * 60})
    return reply.json()["status"], bool(reply.json()["flag"])


def test_failed_checks_in_a_row_deactivate_all_but_the_last_submission(gateway):
    first, last = gateway.add(), gateway.add()
    assert [hand_in(gateway, first, ms)[0] for ms in (9000, 10, 9000, 9000)] == ["deployed"] * 3 + ["inactive"]
    assert "p95 of 9000.0 ms is above slo.p95_ms=2000" in gateway.registry.get(first).reason
    assert [hand_in(gateway, last, ms) for ms in (9000, 9000, 10)] == [("deployed", flag) for flag in (0, 1, 0)]


def test_a_handed_in_test_that_overfilled_the_queue_is_no_strike(gateway):
    id, _ = gateway.add(), gateway.add()
    samples = [{"latency_ms": 9000}] * 60 + [{"latency_ms": 1, "error": "HTTP 429"}] * 60
    for _ in range(2):
        found = gateway.http.post(f"/v1/submissions/{id}/checks", json={"samples": samples}).json()
    assert (found["status"], found["strikes"], "overloaded" in found["flag"]) == ("deployed", 0, True)


def test_a_dry_run_only_flags(trained):
    with Gateway(trained / "model", "watch.dry_run=true", "watch.failures=1").serving() as gateway:
        first, _ = gateway.add(), gateway.add()
        assert hand_in(gateway, first, 9000) == ("deployed", True)


def test_actions_can_be_repeated_and_teardown_keeps_the_history(gateway):
    id, other = gateway.add(), gateway.add()
    actions = "deactivate", "deactivate", "teardown", "teardown"
    replies = [gateway.http.post(f"/v1/submissions/{id}/{action}").json()["status"] for action in actions]
    assert replies == ["inactive", "inactive", "torndown", "torndown"]
    assert gateway.fleet.artifacts.ids() == {other}
    events = gateway.http.get(f"/v1/submissions/{id}").json()["events"]
    assert [event["name"] for event in events] == ["pending", "deployed", "inactive", "torndown"]
    assert (gateway.http.post(f"/v1/submissions/{id}/redeploy").status_code, ask(gateway, id).status_code) == (409, 410)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, 202),
        ({"model": "/somewhere/else"}, 400),
        ({"model": "{home}/runs/../registry.db"}, 400),
        ({"settings": {"serve.allowed_folders": ["/"]}}, 400),
        ({"settings": {"data.train": "/somewhere/else"}}, 400),
        ({"settings": {"quality.data": "/somewhere/else"}}, 400),
        ({"settings": {"stress.inputs": "/somewhere/else"}}, 400),
        ({"name": "../x"}, 400),
        ({"precision": "fp8"}, 422),
    ],
)
def test_a_submission_over_http_stays_in_the_allowed_folders(gateway, home, change, status):
    body = {"model": "{home}/runs/a/model", "name": "new"} | change
    reply = gateway.http.post("/v1/submissions", json=body | {"model": body["model"].format(home=home)})
    assert (reply.status_code, len(gateway.registry.find([Status.PENDING]))) == (status, status == 202)


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://other.test"}, {"Host": "rebound.test"}, {"Sec-Fetch-Site": "cross-site"}]
)
def test_without_a_key_another_origin_cannot_call_the_admin_routes(gateway, headers):
    id = gateway.add()
    assert gateway.http.post(f"/v1/submissions/{id}/teardown", headers=headers).status_code == 403
    assert gateway.registry.get(id).status == Status.DEPLOYED
    assert gateway.http.get("/v1/submissions", headers={"Origin": gateway.url}).status_code == 200


def test_each_key_opens_only_its_own_routes(trained, monkeypatch):
    monkeypatch.setenv("SEATRIAL_API_KEY", "user")
    monkeypatch.setenv("SEATRIAL_ADMIN_KEY", "admin")
    with Gateway(trained / "model").serving() as gateway:
        gateway.add()
        for key, expected in {"wrong": [401, 401, 401], "user": [200, 200, 403], "admin": [200, 200, 200]}.items():
            headers = {"Authorization": f"Bearer {key}"}
            others = [gateway.http.get(route, headers=headers) for route in ("/metrics", "/v1/submissions")]
            assert [reply.status_code for reply in (ask(gateway, headers=headers), *others)] == expected
        assert gateway.http.get("/healthz").status_code == 200


def test_an_address_beyond_loopback_needs_a_key():
    with pytest.raises(InputError, match="set SEATRIAL_API_KEY"):
        check_address(ServeSettings(host="0.0.0.0"))
