"""Writes tools, their calls and their results as plain text, wherever a chat template would leave them out.

The form is that of the Hermes models, which many others have taken over. Training and serving both go through it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from modeling.kinds.chat.request import Message, Messages, TemplateVariables, Tool, ToolCall
from modeling.kinds.request import RequestError

# A conversation on which a template shows what it does. No template's own text has these words.
PROBE_TOOLS: list[Tool] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {
                "type": "object",
                "properties": {"probe_key": {"type": "string", "description": "What."}},
                "required": ["probe_key"],
            },
        },
    }
    for name in ("first_tool", "second_tool")
]
PROBE_ID, PROBE_VALUE = "probeCall", "ProbeValue"  # Mistral's templates insist on ids of nine letters and digits
PROBE_CALLS: list[ToolCall] = [
    {"id": PROBE_ID, "type": "function", "function": {"name": name, "arguments": {"probe_key": PROBE_VALUE}}}
    for name in ("first_tool", "second_tool")
]
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}

OFFER = (
    "You can call these tools:\n{tools}\n"
    'To call one, write <tool_call>\n{{"name": its name, "arguments": an object}}\n</tool_call>'
)

Render = Callable[[Messages, TemplateVariables], str]


def probe_reply(calls: int) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": PROBE_CALLS[:calls]}


def call_text(call: ToolCall) -> str:
    function = {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"


@dataclass(frozen=True)
class ToolSupport:
    """Says which parts a template shows by itself."""

    tools: bool
    calls: bool
    results: bool
    system: bool

    @classmethod
    def of(cls, render: Render) -> "ToolSupport":
        def shows(word: str, messages: Messages) -> bool:
            try:
                return word in render(messages, {"tools": PROBE_TOOLS})
            except RequestError:
                return False

        calls = shows(PROBE_VALUE, [QUESTION, probe_reply(1)])
        result: Message = {"role": "tool", "content": "ProbeResult", "tool_call_id": PROBE_ID, "name": "first_tool"}
        return cls(
            tools=shows("second_tool", [QUESTION]),
            calls=calls,
            results=shows("ProbeResult", [QUESTION, probe_reply(1) if calls else _in_text(probe_reply(1)), result]),
            system=shows("ProbeSystem", [{"role": "system", "content": "ProbeSystem"}, QUESTION]),
        )

    def spelled_out(self, messages: Messages, variables: TemplateVariables) -> Messages:
        """Returns the messages, with all in their text that the template would not show."""
        shown: Messages = []
        for index, message in enumerate(messages):
            if message["role"] != "tool" or self.results:
                shown.append(message if self.calls else _in_text(message))
                continue
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if index and messages[index - 1]["role"] == "tool":  # many templates need the speakers to take turns
                text = f"{shown.pop()['content']}\n{text}"
            shown.append({"role": "user", "content": text})
        if self.tools or not (tools := cast(list[Tool], variables.get("tools"))):
            return shown
        listed = ({key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools)
        offer = OFFER.format(tools="\n".join(json.dumps(function, ensure_ascii=False) for function in listed))
        first, *rest = shown
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest]
        if self.system:
            return [{"role": "system", "content": offer}, *shown]
        return [first | {"content": f"{offer}\n\n{first['content']}"}, *rest]


def involves_tools(messages: Messages, variables: TemplateVariables) -> bool:
    return bool(variables.get("tools")) or any(m["role"] == "tool" or "tool_calls" in m for m in messages)


def _in_text(message: Message) -> Message:
    calls = (plain := message.copy()).pop("tool_calls", [])
    return plain | {"content": "\n".join(filter(None, [plain["content"], *map(call_text, calls)]))}
