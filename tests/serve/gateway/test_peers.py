"""Two replicas of the gateway, with a direct call in the place of Serve's broadcast."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve.gateway.peers import Peers
from serve.policy.health import Health, pooled
from tests.support import servers, tiny
from tests.support.gateway import Gateway


@pytest.fixture
def pair(trained):
    gateways, living = [Gateway(trained / "model") for _ in range(2)], []

    async def broadcast(timeout_s, method, arguments):
        return [await getattr(peers, method)(*arguments) for peers in living]

    for gateway in gateways:
        gateway.peers = Peers(gateway.dispatcher, broadcast)
        living.append(gateway.peers)
    with gateways[0].serving() as first, gateways[1].serving() as second:
        id = first.add("tickets", "serve.queue=5")
        yield first, second, living, id


def ask(gateway):
    return gateway.http.post("/v1/systemone", json=tiny.REQUESTS[0] | {"model": "tickets"}).status_code


def test_metrics_and_attempts_count_both_and_no_count_falls_when_one_ends(pair, monkeypatch):
    first, second, living, id = pair
    assert [ask(gateway) for gateway in (first, second, second)] == [200] * 3
    assert len(asyncio.run(first.peers.ask_monitors("attempts", id, 0))) == 3
    assert [gateway.metric("seatrial_requests_total", status="200") for gateway in (first, second)] == [3, 3]
    living.remove(second.peers)
    monkeypatch.setattr("serve.gateway.peers.SILENCE_S", 0)
    ask(first)
    assert first.metric("seatrial_request_seconds_bucket", le="+Inf") == 4
    assert first.dispatcher.place == (0, 1)


def test_a_queues_limit_holds_over_both(pair):
    first, second, _, _ = pair
    released = threading.Event()
    for gateway in (first, second):
        gateway.metric("seatrial_in_flight")  # which makes it look for the other
        gateway.before_answer = lambda id: asyncio.to_thread(released.wait, 60)
    with ThreadPoolExecutor(12) as pool:
        replies = [pool.submit(ask, gateway) for gateway in (first, second) * 6]
        servers.eventually(lambda: sum(reply.done() for reply in replies) == 7, 30)
        asyncio.run(second.dispatcher.refresh())
        depth = second.metric("seatrial_queue_depth")
        released.set()
    assert (sorted(reply.result() for reply in replies), depth) == ([200] * 5 + [429] * 7, 5)


def test_a_gateway_that_has_just_started_does_not_hide_that_a_submission_is_down():
    down, up = Health(has_answered=True, missed_probes=3), Health(has_answered=True)
    assert [pooled(views).is_down for views in ([down, Health()], [down, up])] == [True, False]
    assert pooled([Health(True, failures=2), Health(True, failures=1)]).is_failing
