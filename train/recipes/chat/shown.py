"""Finds what a chat template leaves out of a row, so that no field is dropped in silence."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import cast

from conf.errors import InputError
from modeling.kinds.chat.render import Renderer
from modeling.kinds.chat.request import ChatBody, Messages, TemplateVariables, Tool
from modeling.kinds.chat.structure.syntax import Syntax
from train.data.chats import ChatRow, ChatRowT
from train.data.files import DataFile
from train.data.records import Record
from train.data.staging import Reader

MARK = "\u2063mark\u2063"  # stands for a message's text


def checked(
    read: Reader[ChatRowT], renderer: Renderer, sides: Callable[[ChatRowT], list[Messages]]
) -> Reader[ChatRowT]:
    """Returns a reader that takes out of each row what the template does not show, and notes it in the record."""
    roles_shown: dict[str, bool] = {}
    ends = {end for end in (renderer.end_of_turn(), renderer.tokenizer.eos_token_id) if end is not None}
    reads_calls = functools.cache(lambda: Syntax.of(renderer, ends).reads_calls)

    def reader(file: DataFile) -> Iterator[tuple[Record, ChatRowT]]:
        for record, row in read(file):
            try:
                _prune(record, renderer, row, [messages for messages in sides(row) if messages], roles_shown)
            except InputError as error:
                raise record.error(str(error).rstrip(".")) from None
            if variables := cast(ChatRow, row).get("template"):
                row["input"] |= _as_parameters(variables, with_tools="tools" in variables and reads_calls())
            yield record, row

    return reader


def _as_parameters(variables: TemplateVariables, with_tools: bool) -> ChatBody:
    """Returns what a sample request needs to have the row's prompt. No schema is enforced on it."""
    others = {name: value for name, value in variables.items() if name != "tools"}
    body: ChatBody = {"chat_template_kwargs": others} if others else {}
    tools = cast(list[Tool], variables["tools"]) if with_tools else []
    if tools and all(isinstance(tool["function"].get("parameters"), dict | None) for tool in tools):
        body["tools"] = copy.deepcopy(tools)
        for tool in body["tools"]:
            tool["function"].pop("strict", None)
    return body


def _prune(record: Record, renderer: Renderer, row: ChatRow, sides: list[Messages], roles: dict[str, bool]) -> None:
    variables = row.pop("template", {})
    _check_roles(record, renderer.using(variables), sides, roles)
    _prune_messages(record, renderer.using(variables), sides)
    if variables and _prune_variables(record, renderer, sides[0], variables):
        row["template"] = variables


def _check_roles(record: Record, renderer: Renderer, conversations: list[Messages], shown: dict[str, bool]) -> None:
    for messages in conversations:
        for role in {message["role"] for message in messages} & {"system", "tool"}:
            if role not in shown:
                marked = [m | {"content": MARK} if m["role"] == role else m for m in messages]
                shown[role] = MARK in renderer.text(cast(Messages, marked), open_reply=False)
            if not shown[role]:
                record.dropped.add(f"{role} messages, which the chat template leaves out")


def _prune_messages(record: Record, renderer: Renderer, conversations: list[Messages]) -> None:
    messages = [cast(dict[str, object], message) for side in conversations for message in side]
    for key in sorted({key for message in messages for key in message} - {"role", "content", "weight"}):
        if any(_shows(renderer, side, key) for side in conversations):
            continue
        record.dropped.add(f"messages.{key}")
        for message in messages:
            message.pop(key, None)


def _shows(renderer: Renderer, messages: Messages, key: str) -> bool:
    """Looks at the conversation up to each reply, since a template may show only the last one's reasoning."""
    without = cast(Messages, [{name: value for name, value in m.items() if name != key} for m in messages])
    ends = [
        end for end in range(len(messages), 0, -1) if end == len(messages) or messages[end - 1]["role"] == "assistant"
    ]
    try:
        return any(renderer.text(messages[:end], False) != renderer.text(without[:end], False) for end in ends)
    except InputError:  # the template needs the key; any other fault shows when the row is measured
        return True


def _prune_variables(record: Record, renderer: Renderer, messages: Messages, variables: TemplateVariables) -> bool:
    """Returns whether any variable is left."""

    def texts(given: TemplateVariables) -> list[str]:
        return [renderer.using(given).text(messages[:end], end is not None) for end in (None, -1) if messages[:end]]

    for name in list(variables):
        whole = texts(variables)
        try:
            is_shown = texts({key: value for key, value in variables.items() if key != name}) != whole
        except InputError:  # the template needs it
            is_shown = True
        if not is_shown:
            record.dropped.add(f"{name}, which the chat template leaves out")
            del variables[name]
    return bool(variables)
