"""Traffic for chat models."""

from collections.abc import Callable
from typing import Any

from conf.body import Body
from load_tests.traffic.base import Traffic


def _new_conversation(body: Any, nonce: int) -> Body:
    """Returns a streamed request whose first user message is new.

    A system prompt stays cached, as it would in real traffic. A training row loses its reply.
    """
    messages = [dict(message) for message in body["messages"]]
    if messages[-1]["role"] == "assistant":
        messages.pop()
    if first := next((message for message in messages if message["role"] == "user"), None):
        text = first["content"]
        first["content"] = f"{nonce} {text}" if isinstance(text, str) else [{"type": "text", "text": f"{nonce}"}, *text]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    limit = {} if body.get("max_completion_tokens") else {"max_tokens": 16}
    return limit | body | {"messages": messages} | streamed


def _with_text(body: Any, resize: Callable[[str], str]) -> Body:
    """Returns a request whose only message is made of the text of the user's messages."""
    text = " ".join(str(message["content"]) for message in body["messages"] if message["role"] == "user")
    return body | {"messages": [{"role": "user", "content": resize(text)}]}


def _with_reply_tokens(body: Any, tokens: int) -> Body:
    return body | {"max_tokens": tokens, "max_completion_tokens": None, "stop": [], "ignore_eos": True}


def _chat_fault(body: Any, events: Any) -> str | None:
    try:
        if any("error" in event for event in events):
            return "the stream ended in an error"
        ends = [choice for event in events for choice in event["choices"] if choice["finish_reason"]]
        if len(ends) != body.get("n", 1) or events[-1]["usage"]["completion_tokens"] < 1:
            return "the reply is not finished"
    except (KeyError, TypeError, IndexError) as error:
        return f"the reply is malformed ({error!r})"
    return None


TRAFFIC = Traffic(
    "/v1/chat/completions",
    _new_conversation,
    _chat_fault,
    streams=True,
    rate=2.0,
    with_text=_with_text,
    with_reply_tokens=_with_reply_tokens,
)
