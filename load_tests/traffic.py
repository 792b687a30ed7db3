"""For each kind of model: where its requests go, how to make one new, and what a good reply holds."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

CHECK_HEADER = "x-seatrial-check"  # holds the registry's secret, in the checks that Seatrial runs itself
SUBMISSION_HEADER = "x-seatrial-submission"

Body = dict[str, Any]


@dataclass(frozen=True)
class Traffic:
    route: str
    vary: Callable[[Body, int], Body]  # so that a repeated sample is not answered from the prefix cache
    fault: Callable[[Body, Any], str | None]  # what is wrong with a reply
    streams: bool = False  # its reply is then the list of its events
    rate: float = 4.0  # requests a second in a check, by default; more than this can fill two cores


def _new_state(body: Body, nonce: int) -> Body:
    state = body["state"]
    varied = f"{nonce} {state}" if isinstance(state, str) else [nonce, state]
    return {"state": varied, "questions": body["questions"]}


def _decision_fault(body: Body, reply: Any) -> str | None:
    try:
        if reply["answers"].keys() != body["questions"].keys():
            return "the answers are not those of the questions"
        for name, question in body["questions"].items():
            answer, kind = reply["answers"][name], question["type"]
            if answer["type"] != kind:
                return "an answer has the wrong type"
            if kind == "noul":
                probabilities = [answer["noul"], 1 - answer["noul"]]
            else:
                options = question["criteria"] if kind == "choice" else map(str, range(len(question["criteria"])))
                probabilities = [answer["probabilities"][option] for option in options]
            if not (min(probabilities) >= 0 and math.isclose(sum(probabilities), 1, abs_tol=1e-3)):
                return "an answer is not a distribution"
            if kind == "choice" and answer["probabilities"][answer["choice"]] < max(probabilities):
                return "a choice is not the likeliest option"
    except (KeyError, TypeError, AttributeError) as error:
        return f"the reply is malformed ({error!r})"
    return None


def _picture_fault(body: Body, reply: Any) -> str | None:
    try:
        pictures = [base64.b64decode(item["b64_json"], validate=True) for item in reply["data"]]
    except (KeyError, TypeError, ValueError) as error:
        return f"the reply is malformed ({error!r})"
    whole = sum(picture.startswith(b"\x89PNG") and picture[-8:-4] == b"IEND" for picture in pictures)
    return None if whole == body.get("n", 1) else "the reply lacks a picture"


def _new_conversation(body: Body, nonce: int) -> Body:
    """A system prompt stays cached, as it would in real traffic. A training row loses its reply."""
    messages = body["messages"][: -1 if body["messages"][-1]["role"] == "assistant" else None]
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    messages = [m | {"content": f"{nonce} {m['content']}"} if index == first else m for index, m in enumerate(messages)]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {"max_tokens": 16} | body | {"messages": messages} | streamed


def _chat_fault(body: Body, events: Any) -> str | None:
    try:
        if any("error" in event for event in events):
            return "the stream ended in an error"
        ends = [choice for event in events for choice in event["choices"] if choice["finish_reason"]]
        if len(ends) != body.get("n", 1) or events[-1]["usage"]["completion_tokens"] < 1:
            return "the reply is not finished"
    except (KeyError, TypeError, IndexError) as error:
        return f"the reply is malformed ({error!r})"
    return None


TRAFFIC = {
    "chat": Traffic("/v1/chat/completions", _new_conversation, _chat_fault, streams=True, rate=2.0),
    "decision": Traffic("/v1/systemone", _new_state, _decision_fault),
    "image": Traffic("/v1/images/generations", lambda body, nonce: body | {"seed": nonce}, _picture_fault),
}
