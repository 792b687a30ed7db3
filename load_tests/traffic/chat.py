"""Traffic for chat models."""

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
        first["content"] = f"{nonce} {first['content']}"
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {"max_tokens": 16} | body | {"messages": messages} | streamed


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


TRAFFIC = Traffic("/v1/chat/completions", _new_conversation, _chat_fault, streams=True, rate=2.0)
