"""What a stress check needs to know about a kind of model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from conf.body import Body
from conf.kinds import kinds

CHECK_HEADER = "x-seatrial-check"  # holds the registry's secret, in the checks that Seatrial runs itself
SUBMISSION_HEADER = "x-seatrial-submission"


@dataclass(frozen=True)
class Traffic:
    """Requests and replies are as `json.loads` gives them, since a check trusts neither and sees what a client sees."""

    route: str
    vary: Callable[[Any, int], Body]  # changes a sample request, so that the prefix cache does not answer it
    find_fault: Callable[[Any, Any], str | None]  # says what is wrong with the reply to a request, if anything
    streams: bool = False  # the reply is then the list of its events
    rate: float = 4.0  # requests a second in a check, by default; more than this can fill two cores
    # Each of these returns a request of another size. The first is given what repeats or cuts a text to that size.
    with_text: Callable[[Any, Callable[[str], str]], Body] | None = None
    with_reply_tokens: Callable[[Any, int], Body] | None = None


@functools.cache
def traffic_of(kind: str) -> Traffic:
    name = kinds()[kind].traffic
    assert name, f"a {kind} model has no route"
    return resolve_name(name)
