"""Conversations, preference pairs and prompts with answers, in the layouts that other trainers read."""

from collections.abc import Iterator

from modeling.kinds.chat.request import ChatBody, Messages, parse_messages, sample_request
from modeling.kinds.request import RequestError
from train.data.records import DataFile, Record, read_records
from train.data.staging import Row

PROMPTS = "prompt", "question", "instruction", "problem"
COMPLETIONS = "completion", "response", "answer", "output", "chosen"
COLUMNS = "messages", "system", "input", "rejected", *PROMPTS, *COMPLETIONS


class ConversationRow(Row):
    input: ChatBody
    messages: Messages  # the last is the assistant's
    first: int  # the assistant's messages from this index on are trained on


class PairRow(Row):
    input: ChatBody
    prompt: Messages
    chosen: Messages  # what follows the prompt
    rejected: Messages


class TaskRow(Row):
    input: ChatBody
    fields: dict[str, object]  # all that the file has in this row, for a reward function


def read_conversations(file: DataFile) -> Iterator[tuple[Record, ConversationRow]]:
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
        request = sample_request(history, last["content"])
        yield record, ConversationRow(input=request, messages=[*history, last], first=len(prompt))


def read_pairs(file: DataFile) -> Iterator[tuple[Record, PairRow]]:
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
        request = sample_request(chosen[:-1], chosen[-1]["content"])
        yield record, PairRow(input=request, prompt=chosen[:shared], chosen=chosen[shared:], rejected=rejected[shared:])


def read_tasks(file: DataFile, needs_answer: bool) -> Iterator[tuple[Record, TaskRow]]:
    for record in read_records(file, COLUMNS):
        messages = _turns(record, "messages", "user") if _given(record, "messages") else _prompt(record)
        if not messages:
            raise record.error("it needs a `prompt`, or `messages`")
        if needs_answer and not _given(record, "answer"):
            raise record.error("it needs an `answer` to compare replies with")
        yield record, TaskRow(input=sample_request(messages), fields=record.fields)


def _given(record: Record, *names: str) -> str | None:
    return next((name for name in names if record.fields.get(name) not in (None, "", [])), None)


def _turns(record: Record, name: str, role: str) -> Messages:
    """Returns the field's messages, or its text as one message in this role."""
    value = record.fields[name]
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
    """Returns the prompt and what follows it. Some files repeat the prompt at the start of a reply's messages."""
    reply = _turns(record, name, "assistant")
    return ([], reply) if reply[0]["role"] != "assistant" else (_prompt(record), reply)
