"""Conversations, preference pairs and prompts with answers, in the layouts that other trainers read."""

import os
from collections.abc import Iterator
from typing import NotRequired, TypeVar, cast

from modeling.kinds.chat.request import ChatBody, Messages, TemplateVariables, Tool, parse_messages, sample_request
from modeling.kinds.request import RequestError
from train.data.files import DataFile
from train.data.messages import decoded, history_of, messages_of, tools_of, transcript_of
from train.data.records import Record, is_empty, read_records
from train.data.staging import Row
from train.data.tables import column_key

CONVERSATIONS = "messages", "conversations", "conversation"
PROMPTS = "prompt", "question", "instruction", "problem"
COMPLETIONS = "completion", "response", "answer", "output", "chosen", "preferred_output"
CHOSEN, REJECTED = ("chosen", "preferred_output"), ("rejected", "non_preferred_output")
SYSTEM = "system", "system_prompt"
COLUMNS = "input", "text", *CONVERSATIONS, *SYSTEM, *PROMPTS, *COMPLETIONS, *REJECTED
SAMPLE_CHARACTERS = 200  # of a plain text, for the request that stands for it


class ChatRow(Row):
    input: ChatBody
    template: NotRequired[TemplateVariables]


class ConversationRow(ChatRow):
    messages: Messages  # the last is the assistant's
    first: int  # the assistant's messages from this index on are trained on, unless their weight is 0
    text: NotRequired[str]  # in place of messages: a plain text, of which every token is trained on


class PairRow(ChatRow):
    prompt: Messages
    chosen: Messages  # what follows the prompt
    rejected: Messages


class TaskRow(ChatRow):
    fields: dict[str, object]  # all that the file has in this row, for a reward function
    messages: NotRequired[Messages]  # the prompt, where it holds more than a request can


ChatRowT = TypeVar("ChatRowT", bound=ChatRow)


def read_conversations(file: DataFile) -> Iterator[tuple[Record, ConversationRow]]:
    for record in _records(file):
        if record.given("text") and not record.given(*CONVERSATIONS, *PROMPTS, *COMPLETIONS, "input"):
            text = str(record.fields["text"])
            request = sample_request([{"role": "user", "content": text[:SAMPLE_CHARACTERS]}])
            yield record, ConversationRow(input=request, messages=[], first=0, text=text)
            continue
        messages, first = _conversation(record)
        replies = [i for i, m in enumerate(messages) if i and m["role"] == "assistant" and m.get("weight", 1)]
        if not replies or replies[-1] < first:
            raise record.error("it has no reply of the assistant's to learn from")
        if messages[replies[-1] + 1 :]:
            record.dropped.add("messages after the last reply")
        *history, last = messages[: replies[-1] + 1]
        _check_texts(
            record, [m for i, m in enumerate(messages[: replies[-1] + 1]) if m["role"] == "user" or i in replies]
        )
        row = ConversationRow(input=_request(record, history, last["content"]), messages=[*history, last], first=first)
        yield record, _with_variables(record, row)


def _conversation(record: Record) -> tuple[Messages, int]:
    """Returns the messages, and the index from which the assistant's are trained on."""
    if str(record.fields.peek("label")).strip().lower() == "false":
        raise record.error("its `label` marks a reply to avoid, which sft would teach: keep only the good rows")
    reply = record.given(*COMPLETIONS)
    if record.given(*CONVERSATIONS) and (not reply or _prompt(record)[-1]["role"] == "assistant"):
        return _prompt(record), 0
    if not reply:
        raise record.error("it needs `messages`, a `prompt` and a `completion`, or a `text`")
    prompt, completion = _split(record, reply)
    return prompt + completion, 0 if record.given("history") else len(prompt)  # Alpaca's history is learned too


def read_pairs(file: DataFile) -> Iterator[tuple[Record, PairRow]]:
    for record in _records(file):
        if None in (names := (record.given(*CHOSEN), record.given(*REJECTED))):
            raise record.error("it needs `chosen` and `rejected`")
        chosen, rejected = _implicit_pair(record) or (
            [m for part in _split(record, n) for m in part] for n in names if n
        )
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(chosen), len(rejected)) - 1)
        if not shared:
            raise record.error("it needs a `prompt`, or a `chosen` and a `rejected` that begin alike")
        if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
            raise record.error("`chosen` and `rejected` must end with the assistant's message")
        if not (chosen[-1].get("weight", 1) and rejected[-1].get("weight", 1)):
            raise record.error("the last message of `chosen` and of `rejected` must not have the weight 0")
        _check_texts(record, [message for message in chosen[:shared] if message["role"] == "user"])
        request = _request(record, chosen[:-1], chosen[-1]["content"])
        row = PairRow(input=request, prompt=chosen[:shared], chosen=chosen[shared:], rejected=rejected[shared:])
        yield record, _with_variables(record, row)


def _implicit_pair(record: Record) -> list[Messages] | None:
    """Returns both sides of a row whose two texts each begin with the prompt."""
    texts = [text for name in ("chosen", "rejected") if isinstance(text := record.fields.get(name), str)]
    if len(texts) < 2 or record.given(*CONVERSATIONS, *PROMPTS, "input"):
        return None
    sides = [side for text in texts if (side := transcript_of(text))]
    if len(sides) < 2:
        if not (prompt := os.path.commonprefix(texts).rpartition(" ")[0]):  # noqa: RUF071
            raise record.error("it needs a `prompt`, or a `chosen` and a `rejected` that begin alike")
        sides = [
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": text[len(prompt) + 1 :]}]
            for text in texts
        ]
    return [_with_system(record, side) for side in sides]


def read_tasks(file: DataFile, needs_answer: bool, reads_all: bool = False) -> Iterator[tuple[Record, TaskRow]]:
    """`reads_all` is for a reward function, which is given every field."""
    for record in _records(file):
        if not (messages := _prompt(record)):
            raise record.error("it needs a `prompt`, or `messages`")
        if needs_answer and is_empty(record.fields.get("answer")):
            raise record.error("it needs an `answer` to compare replies with")
        _check_texts(record, [message for message in messages if message["role"] == "user"])
        record.fields.read.update(record.fields if reads_all else ())
        row = TaskRow(input=_request(record, messages), fields=dict(record.fields.items()))
        if messages != row["input"]["messages"]:
            row["messages"] = messages
        yield record, _with_variables(record, row)


def _records(file: DataFile) -> Iterator[Record]:
    for record in read_records(file, COLUMNS):
        yield _unwrapped(record)


def _unwrapped(record: Record) -> Record:
    if isinstance(inner := record.fields.peek("input"), dict) and "messages" in inner:  # OpenAI's preference files
        del record.fields["input"]
        record.fields.update(inner)
    return record


def request_in(record: Record, column: str | None) -> ChatBody:
    """Returns the request for a reply to the row. A reply that its messages already end with is left out."""
    messages = _prompt(_unwrapped(record), (column_key(column),) if column else (*CONVERSATIONS, *PROMPTS, "text"))
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise record.error("it needs a `prompt`, `messages` or a `text`: fill it in, or set data.text_column")
    row = _with_variables(record, ChatRow(input=_request(record, messages)))
    body: ChatBody = {"messages": row["input"]["messages"], "chat_template_kwargs": dict(row.get("template", {}))}
    if tools := body["chat_template_kwargs"].pop("tools", None):
        body["tools"] = cast(list[Tool], tools)
    return body


def _request(record: Record, history: Messages, reply: str | None = None) -> ChatBody:
    if not history:
        raise record.error("it has no message of the user's")
    try:
        return sample_request(parse_messages(history), reply)
    except RequestError as error:
        raise record.error(str(error)) from None


def _check_texts(record: Record, messages: Messages) -> None:
    for message in messages:
        if is_empty(message["content"]) and "tool_calls" not in message:
            raise record.error(f"a message of the {message['role']}'s has no text: fill it in or delete the row")


def _with_variables(record: Record, row: ChatRowT) -> ChatRowT:
    name = "chat_template_kwargs"
    if not isinstance(variables := decoded(record, name, record.fields[name]) if record.given(name) else {}, dict):
        raise record.error(f"{name} must be an object")
    if (name := record.given("tools", "functions") or "") and (tools := tools_of(record, name, record.fields[name])):
        variables = variables | {"tools": tools}
    if variables:
        row["template"] = variables
    return row


def _turns(record: Record, name: str, role: str) -> Messages:
    """Returns the field's messages, or its text as one message in this role."""
    value = record.fields[name]
    if isinstance(value, str | int | float) and name not in CONVERSATIONS:
        return [{"role": role, "content": str(value)}]
    return messages_of(record, name, value)


def _prompt(record: Record, names: tuple[str, ...] = (*CONVERSATIONS, *PROMPTS)) -> Messages:
    if not (name := record.given(*names, "input")):
        return []
    messages = _turns(record, name, "user")
    if name in ("instruction", "question") and (about := record.given("input", "context")):
        messages[-1]["content"] += f"\n\n{record.fields[about]}"
    if record.given("history"):
        messages = history_of(record) + messages
    return _with_system(record, messages)


def _with_system(record: Record, messages: Messages) -> Messages:
    if not (name := record.given(*SYSTEM)):
        return messages
    if messages[0]["role"] != "system":
        return _turns(record, name, "system") + messages
    if messages[0]["content"] != record.fields[name]:
        raise record.error(f"it has `{name}`, and another system message among its messages: keep one")
    return messages


def _split(record: Record, name: str) -> tuple[Messages, Messages]:
    """Returns the prompt and what follows it. Some files repeat the prompt at the start of a reply's messages."""
    reply = _turns(record, name, "assistant")
    if reply[0]["role"] == "assistant":
        return _prompt(record, (*PROMPTS, *CONVERSATIONS)), reply
    if any(message["content"] == record.fields.peek("prompt") for message in reply):
        record.fields.read.add("prompt")
    return [], _with_system(record, reply)
