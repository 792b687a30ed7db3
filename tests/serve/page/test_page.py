import pytest
from playwright.sync_api import expect, sync_playwright

from registry.submission import Status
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
    expect(page.locator("#reason")).to_have_text("Deactivated by hand.")
    assert [s.id for s in gateway.registry.find([Status.DEPLOYED])] == [bf16]
    page.get_by_role("link", name=slow).click()
    expect(page.locator("#reason")).to_have_text("<img src=x> was too slow")
    assert all(url.startswith(gateway.url) for url in asked)


def test_the_page_asks_for_a_key_where_one_is_needed(trained, page, monkeypatch):
    monkeypatch.setenv("SEATRIAL_API_KEY", "secret")
    with Gateway(trained / "model").serving() as gateway:
        id = gateway.add()
        page.goto(gateway.url)
        page.get_by_label("Key").fill("secret")
        page.get_by_role("button", name="Use").click()
        expect(page.locator("#fleet")).to_contain_text(id)


def test_the_page_shows_a_chat_models_pace_and_asks_it(chatty, page):
    with Gateway(chatty / "model").serving() as gateway:
        id, samples = gateway.add("bot", "slo.ttft_p95_ms=90"), [{"latency_ms": 99, "ttft_ms": 41, "itl_ms": 7}] * 60
        gateway.http.post(f"/v1/submissions/{id}/checks", json={"samples": samples})
        page.goto(gateway.url)
        expect(page.locator("#latency")).to_contain_text("41 (limit 90)")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#answers")).to_contain_text(f"Answered by {id}")
