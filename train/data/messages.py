"""Brings the messages and tools of a training row into the one form that transformers' chat templates take."""

import json
import re
from typing import Any, cast

from modeling.kinds.chat.request import MAX_MESSAGES, ROLES, Message, Messages, text_of
from modeling.kinds.request import RequestError
from train.data.records import Record, is_empty

# OpenAI's and ShareGPT's names.
ALL_ROLES = (
    ROLES
    | dict.fromkeys(["human", "prompter"], "user")
    | dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call"], "assistant")
    | dict.fromkeys(["function", "observation"], "tool")
)
TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")  # as in the HH-RLHF pairs


def decoded(record: Record, name: str, value: object) -> Any:
    """Returns a list or an object, which a table holds as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise record.error(f"{name} must be JSON, and not plain text") from None
    return _without_nulls(value) if record.fills_nulls else value


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def messages_of(record: Record, name: str, value: object) -> Messages:
    value = decoded(record, name, value)
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not 1 <= len(items) <= MAX_MESSAGES:
        raise record.error(f"{name} must be a list of 1 to {MAX_MESSAGES:,} messages")
    return [_message(record, f"{name}.{index}", item) for index, item in enumerate(items)]


def _message(record: Record, at: str, item: object) -> Message:
    rest = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    speaker = str(rest.pop("role" if "role" in rest else "from", "")).strip().lower()
    if not (role := ALL_ROLES.get(speaker)):
        raise record.error(f"{at}.role must be one of {', '.join(ROLES)}")
    content = rest.pop("content" if "content" in rest else "value", None)
    calls = decoded(record, f"{at}.tool_calls", rest.pop("tool_calls", None) or rest.pop("function_call", []))
    if speaker == "function_call":  # ShareGPT writes the call in place of the text
        content, calls = "", decoded(record, f"{at}.value", content)
    try:
        message: dict[str, object] = {"role": role, "content": text_of("" if calls and not content else content, ())}
    except RequestError as error:
        raise record.error(f"{at}.{error}") from None
    if calls:
        message["tool_calls"] = [_call(record, at, call) for call in (calls if isinstance(calls, list) else [calls])]
    if (weight := rest.pop("weight", 1)) not in (0, 1):
        raise record.error(f"{at}.weight must be 0 or 1")
    if not weight:
        message["weight"] = 0
    return cast(Message, message | {key: value for key, value in rest.items() if not is_empty(value)})


def _call(record: Record, at: str, call: object) -> dict[str, object]:
    """Returns the call with its arguments as an object. OpenAI writes them as text, which a template would quote."""
    whole = _as_function(record, f"{at}.tool_calls", call)
    arguments = decoded(record, f"{at}.tool_calls.arguments", whole["function"].get("arguments") or {})
    if not isinstance(arguments, dict):
        raise record.error(f"{at}.tool_calls.arguments must be a JSON object")
    return whole | {"function": whole["function"] | {"arguments": arguments}}


def _as_function(record: Record, at: str, item: object) -> dict[str, Any]:
    whole = item if isinstance(item, dict) and "function" in item else {"type": "function", "function": item}
    if not isinstance(whole["function"], dict) or not isinstance(whole["function"].get("name"), str):
        raise record.error(f"each of {at} must be a function with a `name`")
    return whole


def tools_of(record: Record, name: str, value: object) -> list[dict[str, Any]]:
    if not isinstance(tools := decoded(record, name, value), list):
        raise record.error(f"{name} must be a list")
    return [_as_function(record, name, tool) for tool in tools]


def history_of(record: Record) -> Messages:
    """Returns Alpaca's `history`, which holds pairs of texts, or else messages."""
    items = decoded(record, "history", record.fields["history"])
    if isinstance(items, list) and all(isinstance(pair, list) for pair in items):
        if any(len(pair) != 2 for pair in items):
            raise record.error("each of `history` must be a pair of a prompt and its reply")
        roles = "user", "assistant"
        items = [{"role": role, "content": text} for pair in items for role, text in zip(roles, pair, strict=True)]
    return messages_of(record, "history", items) if items else []


def transcript_of(text: str) -> Messages | None:
    """Returns the turns of a text in which they begin with "Human:" and "Assistant:"."""
    before, *parts = TRANSCRIPT.split("\n\n" + text.lstrip())
    if before or parts[0] != "Human":
        return None
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": ALL_ROLES[speaker.lower()], "content": said} for speaker, said in pairs]
