"""Conversations, preference pairs and prompts with answers, in the layouts that other trainers read."""

from collections.abc import Iterator
from typing import Any

from modeling.chat.request import Messages, parse_messages, sample_request
from modeling.request import RequestError
from train.data.records import DataFile, Record, read_records
from train.data.staging import Row

PROMPTS = "prompt", "question", "instruction", "problem"
COMPLETIONS = "completion", "response", "answer", "output", "chosen"
COLUMNS = "messages", "system", "input", "rejected", *PROMPTS, *COMPLETIONS


def read_conversations(file: DataFile) -> Iterator[tuple[Record, Row]]:
    """Each row's `messages` end with the assistant's. Those from `first` on are trained on."""
    for record in read_records(file, COLUMNS):
        prompt: Messages = []
        if _given(record, "messages"):
            messages = _turns(record, "messages", "user")
        elif name := _given(record, *COMPLETIONS):
            prompt, messages = _split(record, name)
        else:
            raise record.error("it needs `messages`, or a `prompt` and a `completion`")
        messages = prompt + messages
        replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        if not replies or replies[-1] < len(prompt):
            raise record.error("it has no reply of the assistant's to learn from")
        *history, last = messages[: replies[-1] + 1]
        yield (
            record,
            {"input": sample_request(history, last["content"]), "messages": [*history, last], "first": len(prompt)},
        )


def read_pairs(file: DataFile) -> Iterator[tuple[Record, Row]]:
    """Each row has the messages of its `prompt`, and those that follow it as `chosen` and as `rejected`."""
    for record in read_records(file, COLUMNS):
        if not (_given(record, "chosen") and _given(record, "rejected")):
            raise record.error("it needs `chosen` and `rejected`")
        chosen, rejected = ([m for part in _split(record, name) for m in part] for name in ("chosen", "rejected"))
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(chosen), len(rejected)) - 1)
        if not shared:
            raise record.error("it needs a `prompt`, or lists of messages that begin alike")
        if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
            raise record.error("`chosen` and `rejected` must end with the assistant's message")
        sides = {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}
        yield record, {"input": sample_request(chosen[:-1], chosen[-1]["content"])} | sides


def read_tasks(file: DataFile, needs_answer: bool) -> Iterator[tuple[Record, Row]]:
    """Each row keeps all its `fields`, for a reward function."""
    for record in read_records(file, COLUMNS):
        messages = _turns(record, "messages", "user") if _given(record, "messages") else _prompt(record)
        if not messages:
            raise record.error("it needs a `prompt`, or `messages`")
        if needs_answer and not _given(record, "answer"):
            raise record.error("it needs an `answer` to compare replies with")
        yield record, {"input": sample_request(messages), "fields": record.fields}


def _given(record: Record, *names: str) -> str | None:
    return next((name for name in names if record.fields.get(name) not in (None, "", [])), None)


def _turns(record: Record, name: str, role: str) -> Messages:
    """A field holds messages, or the text of one in this role."""
    value: Any = record.fields[name]
    try:
        plain = isinstance(value, str | int | float) and name != "messages"
        return [{"role": role, "content": str(value)}] if plain else parse_messages(value, name)
    except RequestError as error:
        raise record.error(str(error)) from None


def _prompt(record: Record) -> Messages:
    if not (name := _given(record, *PROMPTS, "input")):
        return []
    messages = _turns(record, name, "user")
    if name == "instruction" and _given(record, "input"):  # the text that it is about
        messages[-1]["content"] += f"\n\n{record.fields['input']}"
    return (_turns(record, "system", "system") if _given(record, "system") else []) + messages


def _split(record: Record, name: str) -> tuple[Messages, Messages]:
    """The prompt and what follows it. Some files repeat the prompt at the start of a reply's messages."""
    reply = _turns(record, name, "assistant")
    return ([], reply) if reply[0]["role"] != "assistant" else (_prompt(record), reply)
