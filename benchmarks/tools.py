"""`python -m benchmarks.tools [SETTING...]`: tunes the default model on calls of six tools, and asks it anew.

The test has neither a wording nor a value of the training rows. It goes over HTTP, with `tool_choice="auto"`.
"""

import json
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import openai

from benchmarks import servers

HELD_OUT = 4  # every so many wordings and values


def tools_and_rows() -> tuple[list[Any], list[Any], list[Any]]:
    """Returns the tools, and the conversations for training and for the test."""
    _, *parts = re.split(r"^\[(.*)\]\n", Path(__file__).with_name("tool_requests.txt").read_text(), flags=re.MULTILINE)
    tools, rows = [], dict[tuple[bool, bool], list[object]]()
    for header, text in zip(parts[::2], parts[1::2], strict=True):
        (name, _, key), (values, *wordings) = header.partition(" "), text.splitlines()
        if key:
            parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
            tools.append({"type": "function", "function": {"name": name, "parameters": parameters}})
        for i, wording in enumerate(wordings, 1):
            for j, value in enumerate(values.split("|"), 1):
                call = {"type": "function", "function": {"name": name, "arguments": {key: value}}}
                reply = {"tool_calls": [call]} if key else {"content": "I am here if you need anything."}
                messages = [{"role": "user", "content": wording.format(value)}, {"role": "assistant"} | reply]
                rows.setdefault((i % HELD_OUT == 0, j % HELD_OUT == 0), []).append(messages)
    return tools, rows[False, False], rows[True, True]


def judge(client: openai.OpenAI, model: str, tools: list[Any], messages: Any) -> tuple[bool, bool]:
    """Returns whether it called the right tool or rightly none, and whether the arguments were right too."""
    options: Any = {"tools": tools, "tool_choice": "auto", "temperature": 0, "max_tokens": 60}
    [choice] = client.chat.completions.create(model=model, messages=messages[:1], **options).choices
    calls: Any = choice.message.tool_calls or []
    found = [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in calls]
    expected = [call["function"] for call in messages[1].get("tool_calls", [])]
    return [call["name"] for call in found] == [call["name"] for call in expected], found == expected


def main(*settings: str) -> None:
    tools, train, test = tools_and_rows()
    with tempfile.TemporaryDirectory() as scratch, servers.service() as (url, command):
        (path := Path(scratch) / "calls.jsonl").write_text(
            "\n".join(json.dumps({"tools": tools, "messages": messages}) for messages in train)
        )
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        for submission in command("run", "sft", f"data.train={path}", *settings)["submissions"]:
            with ThreadPoolExecutor(16) as clients:
                right, whole = map(
                    sum, zip(*clients.map(partial(judge, client, submission["id"], tools), test), strict=True)
                )
            print(f"{submission['precision']}: of {len(test)}, {right} have the right tool and {whole} its arguments")


if __name__ == "__main__":
    main(*sys.argv[1:])
