"""Tells `watch.webhook` of each change of status and each flag, in order and at least once."""

import html
import logging
from dataclasses import asdict
from typing import Any

import requests

from registry.store import Registry
from registry.submission import Event, Submission

log = logging.getLogger("seatrial")

TIMEOUT_S = 10
LONGEST_PAUSE_S = 60
EVENTS_AT_ONCE = 100


def payload(event: Event, submission: Submission) -> dict[str, object]:
    """Returns the JSON for one event. Slack shows its `text`, in which `<` and `>` would begin links and mentions."""
    text = html.escape(f"{submission.id} ({event.name}): {event.message}", quote=False)
    return {"text": text, "event": asdict(event), "submission": submission.id, "name": submission.name}


class Webhook:
    """An event stays in the registry's queue until the receiver has taken it. Without a URL, the queue is emptied."""

    def __init__(self, registry: Registry, url: str | None) -> None:
        self._registry, self._url = registry, url
        self._failures, self._next_try_at = 0, 0.0

    def deliver(self, now: float) -> None:
        if now < self._next_try_at or not (events := self._registry.unsent_events(EVENTS_AT_ONCE)):
            return
        if not self._url:
            return self._registry.mark_sent([event.id for event in events])
        for event in events:
            if problem := _post(self._url, payload(event, self._registry.get(event.submission))):
                self._next_try_at = now + min(LONGEST_PAUSE_S, 2 ** min(8, self._failures))
                self._failures += 1
                log.warning(f"The webhook did not take event {event.id}, which will be sent again: {problem}.")
                return
            self._failures = 0
            self._registry.mark_sent([event.id])


def _post(url: str, body: dict[str, Any]) -> str | None:
    """Returns what went wrong, if anything. It leaves out the URL, which is often a secret."""
    try:
        # A redirect would turn the POST into a GET, whose success delivers nothing.
        with requests.post(url, json=body, timeout=TIMEOUT_S, allow_redirects=False, stream=True) as reply:
            return None if 200 <= reply.status_code < 300 else f"HTTP {reply.status_code}"
    except requests.RequestException as error:
        return type(error).__name__
