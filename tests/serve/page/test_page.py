import asyncio
import contextlib
import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from registry.submission import Status
from serve.policy.routing import Routes
from tests.serve.gateway.test_gateway import hand_in
from tests.support import servers
from tests.support.gateway import Gateway

pytestmark = pytest.mark.slow
QUIET = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=servers.program("chromium"), args=QUIET).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def statuses(gateway):
    return [submission.status for submission in gateway.registry.find()]


def test_the_page_shows_the_fleet_tries_a_model_and_acts(gateway, page):
    bf16 = gateway.add(size_bytes=200 << 20)
    fp4 = gateway.add(precision="fp4", size_bytes=80 << 20, fidelity={"agreement": 0.98, "kl": 0.01})
    slow = gateway.add("slow", status=Status.PENDING)
    gateway.registry.move(slow, Status.INACTIVE, "<img src=x> was too slow")
    hand_in(gateway, fp4, 123)
    asked = []
    page.on("request", lambda request: asked.append(request.url))

    page.goto(f"{gateway.url}/#{fp4}")
    expect(page.locator("#summary")).to_have_text("2 of 3 submissions deployed")
    expect(page.locator("#precisions")).to_contain_text("200 MiB80 MiB")
    expect(page.locator("#latency")).to_contain_text("p95 ≤ 2000 ms")
    expect(page.locator("#timeline")).to_contain_text("p50 123 ms")

    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#answers")).to_contain_text(f"Answered by {fp4}")
    page.get_by_role("button", name="Good answer").click()
    expect(page.locator("#leaderboard")).to_contain_text(fp4)

    page.get_by_role("button", name="Deactivate").click()
    button(page, "Yes, deactivate").click()
    expect(page.locator("#reason")).to_have_text("Deactivated by hand.")
    assert [s.id for s in gateway.registry.find([Status.DEPLOYED])] == [bf16]
    page.get_by_role("link", name=slow).click()
    expect(page.locator("#reason")).to_have_text("<img src=x> was too slow")
    assert all(url.startswith(gateway.url) for url in asked)


def test_a_second_click_stops_no_other_model_and_the_focus_stays(gateway, page):
    *_, newest = (gateway.add(name) for name in ("a", "b", "c"))
    page.goto(gateway.url)
    button(page, "Deactivate").dblclick()
    expect(page.locator("#question")).to_contain_text(f"Take {newest} out of service?")
    button(page, "Cancel").click()
    assert statuses(gateway) == ["deployed"] * 3
    expect(button(page, "Deactivate")).not_to_have_attribute("aria-busy", "true")
    page.keyboard.press("Enter")  # the focus is back on the action
    button(page, "Yes, deactivate").press("Enter")
    expect(page.locator("#title")).to_have_text(f"{newest} · inactive")
    expect(button(page, "Deactivate")).to_be_focused()
    button(page, "Deactivate").click(force=True)
    assert (statuses(gateway), page.locator("#question").is_visible()) == (["deployed", "deployed", "inactive"], False)
    (link := page.get_by_role("link").last).press("Enter")
    expect(link).to_have_attribute("aria-current", "true")
    expect(link).to_be_focused()


def test_news_in_the_middle_of_a_click_or_a_question_disturbs_neither(gateway, page):
    other, id = gateway.add(), gateway.add()
    gateway.registry.update(id, ramp=0.2)
    page.goto(gateway.url)
    ramps = iter((0.3, 0.4, 0.5, 0.7))

    def redraw():
        gateway.registry.update(id, ramp=(ramp := next(ramps)))
        gateway.dispatcher.routes = Routes(gateway.registry.find([Status.DEPLOYED]), None)
        expect(page.locator("#rollout")).to_contain_text(f"at a weight of {ramp}. It gets {ramp / (1 + ramp):.0%}")

    def click_across_a_redraw(control):
        control.hover()
        page.mouse.down()
        redraw()
        page.mouse.up()

    click_across_a_redraw(button(page, "Deactivate"))
    expect(page.locator("#question")).to_contain_text("It has 23% of the traffic")  # as it is now: 0.3 of 1.3
    redraw()
    button(page, "Cancel").click()
    expect(button(page, "Deactivate")).to_be_focused()
    click_across_a_redraw(button(page, "Pause"))
    expect(page.locator("#rollout")).to_contain_text("paused")
    click_across_a_redraw(page.get_by_role("link", name=other))
    expect(page.locator("#title")).to_contain_text(other)

    page.locator("#model").select_option(other)
    newest = gateway.add("another")
    expect(page.locator("#model")).to_contain_text(newest)
    expect(page.locator("#model")).to_have_value(other)


def test_it_shows_a_failed_check_a_running_one_the_gate_and_the_runs(gateway, page, trained, home):
    gate = {"verdict": "pass", "reason": "no worse", "measure": "accuracy", "rows": 40, "score": 0.9}
    id = gateway.add(quality_gate=gate | {"incumbent": "old", "incumbent_score": 0.85})
    shutil.copytree(trained, home / "runs/first")
    for latency_ms in (100, 9000):
        hand_in(gateway, id, latency_ms)
    with gateway.fleet.checks._shown_as_running(gateway.registry.get(id)):
        page.goto(gateway.url)
        expect(page.locator("#reason")).to_contain_text(
            re.compile(r"running. Its last stress check, at \d\d:\d\d:\d\d, failed")
        )
        expect(page.locator("#fleet")).to_contain_text("checking")
        expect(button(page, "Stress check")).to_be_disabled()
    expect(page.locator("#history circle")).to_have_count(4)
    expect(page.locator("#gate")).to_contain_text("This one90.0%old85.0%")
    expect(page.locator("#runs")).to_contain_text("train.lr=0.005")
    assert len(page.locator("#curves polyline").first.get_attribute("points").split()) == 150


def test_behind_a_proxy_a_rollout_is_steered_and_a_vote_is_blind(gateway, page):
    old, new, other = gateway.add(), gateway.add(), gateway.add("other")
    gateway.registry.update(new, ramp=0.25)
    gateway.registry.vote("key", "other", other, None)
    gateway.fleet.deactivate(other)
    with servers.proxy(gateway.url) as url:
        page.goto(f"{url}#{new}")
        button(page, "Pause").click()
        expect(page.locator("#rollout")).to_contain_text("paused at a weight of 0.25. It gets 20%")
        button(page, "Compare two").click()
        expect(button(page, "A is better")).to_be_visible()
        assert not re.search(f"{old}|{new}", page.locator("#answers").inner_html())
        button(page, "B is better").click()
        expect(page.locator("#answers h3").last).to_contain_text("B was")
        loser, winner = (text.split()[-1] for text in page.locator("#answers h3").all_inner_texts())
        assert gateway.registry.tallies()["tickets"] == {(winner, loser): 1}
        expect(page.locator("#leaderboard table")).to_have_count(2)
        expect(page.locator("#leaderboard")).to_contain_text(f"{other}, inactive")
        for action, state in (("Promote", "its full weight"), ("Roll back", "Rolled back by hand")):
            button(page, action).click()
            button(page, f"Yes, {action.lower()}").click()
            expect(page.locator("#detail")).to_contain_text(state)
    assert statuses(gateway) == ["deployed", "inactive", "inactive"]


def test_it_says_when_the_service_hangs_is_down_or_is_lost_behind_a_proxy(trained, page):
    gateway, released = Gateway(trained / "model"), threading.Event()
    with contextlib.ExitStack() as service, contextlib.ExitStack() as proxy:
        service.enter_context(gateway.serving()).add()
        page.goto(proxy.enter_context(servers.proxy(gateway.url)))
        expect(button(page, "Deactivate")).to_be_enabled()
        gateway.registry.counts = lambda: released.wait(60) and {}
        expect(page.locator("#notice")).to_contain_text("The service does not answer.")
        expect(button(page, "Deactivate")).to_be_disabled()
        released.set()
        expect(button(page, "Deactivate")).to_be_enabled()
        for stack, message in ((service, "a proxy answered with status 502"), (proxy, "The service is down")):
            stack.close()
            expect(page.locator("#notice")).to_contain_text(message)
            expect(button(page, "Submit")).to_be_disabled()


def test_on_a_phone_what_was_typed_stays_and_a_mistake_is_named_by_the_button(gateway, page, home):
    id = gateway.add(status=Status.PENDING)
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(gateway.url)
    page.locator("#state").fill("my own words")
    gateway.registry.move(id, Status.DEPLOYED, "It passed.")
    expect(page.locator("#reason")).to_have_text("It passed.")
    expect(page.locator("#state")).to_have_value("my own words")
    page.get_by_text("Questions", exact=True).click()
    button(page, "Add a question").click()
    page.keyboard.type("Which desk?")
    page.get_by_label("Answer").last.select_option("choice")
    button(page, "Ask").click()
    expect(page.locator("#try-message")).to_have_text('"Which desk?" needs at least two different options.')
    expect(page.locator("#try-message")).to_be_in_viewport()
    page.get_by_label("Options").last.fill("<b>north\nsouth")
    button(page, "Ask").click()
    expect(page.locator("#answers")).to_contain_text(re.compile("<b>north|south"))
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    page.get_by_label("Folder or hub name").fill(str(home / "runs/model"))
    page.get_by_label("Name", exact=True).fill("again")
    button(page, "Submit").dblclick()
    expect(page.locator("#title")).to_contain_text("again")
    assert len(statuses(gateway)) == 2


def test_a_refused_key_is_named_and_can_be_tried_again(trained, page, monkeypatch):
    monkeypatch.setenv("SEATRIAL_API_KEY", "secret")
    with Gateway(trained / "model").serving() as gateway:
        id = gateway.add()
        page.goto(gateway.url)
        for key in ("wrong", "ключ", "secret"):
            page.reload()
            page.get_by_label("Key").fill(key)
            button(page, "Use").click()
            expect(page.locator("body")).to_contain_text(id if key == "secret" else "That key was refused")
        expect(page.locator("#key-form")).to_be_hidden()


def test_a_chat_streams_through_a_proxy_and_keeps_its_turns(chatty, page):
    with Gateway(chatty / "model").serving() as gateway, servers.proxy(gateway.url) as url:
        id, samples = gateway.add("bot", "slo.ttft_p95_ms=90"), [{"latency_ms": 99, "ttft_ms": 41, "itl_ms": 7}] * 60
        gateway.http.post(f"/v1/submissions/{id}/checks", json={"samples": samples})
        call, released, asked = gateway.dispatcher._call, threading.Event(), []

        async def held_after_a_piece(submission, body, ticket):
            asked.append([message["role"] for message in body["messages"]])
            async for piece in call(submission, body, ticket):
                yield piece
                await asyncio.to_thread(released.wait, 60 if piece.choices else 0)

        gateway.dispatcher._call = held_after_a_piece
        page.goto(url)
        expect(page.locator("#latency")).to_contain_text("41 (limit 90)")
        button(page, "Ask").click()
        expect(page.locator("#answers .assistant")).not_to_be_empty()
        released.set()
        expect(page.locator("#answers")).to_contain_text(f"Answered by {id}")
        page.locator("#state").fill("And then?")
        button(page, "Ask").click()
        expect(page.locator("#turns .message")).to_have_count(4)
        assert asked == [["user"], ["user", "assistant", "user"]]
