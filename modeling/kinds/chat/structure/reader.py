"""Sorts a reply's text into content, thoughts and calls as it comes, with transformers' response parser."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from modeling.kinds.chat.pieces import Call
from modeling.kinds.chat.request import Tool
from modeling.kinds.chat.structure.syntax import CallSyntax
from modeling.kinds.chat.structure.tools import PROBE_ID
from modeling.private.transformers_api import ParserEvent, ResponseParser, ResponseTemplate

CONTENT, THOUGHTS, CALLS = "content", "reasoning_content", "tool_calls"
_JSON_OBJECT = r'(?P<arguments>\{(?:[^{}"]++|"(?:[^"\\]++|\\.)*+"|(?&arguments))*+\})'


@dataclass(frozen=True)
class Reading:
    template: ResponseTemplate
    prefix: str  # the part of the prompt that may have begun the reply
    hidden: Collection[int]  # the control tokens that mean nothing to the template
    tools: Sequence[Tool] = ()  # that may be called
    parallel: bool = True


def template_for(calls: CallSyntax | None, names: Sequence[str], thoughts: tuple[str, str] | None) -> ResponseTemplate:
    """Returns a template that takes each call in one match, so that no text inside its arguments can end it."""
    fields: dict[str, dict[str, object]] = {CONTENT: {}}
    if thoughts:
        fields[THOUGHTS] = {"open_pattern": rf"\A\s*{_loosely(thoughts[0].strip())}", "close": thoughts[1].strip()}
    if calls:
        starts, ends = [_loosely(calls.first)], [_loosely(calls.last)]
        if calls.between and calls.between.removeprefix(calls.last).lstrip() != calls.first:
            starts.append(between := _loosely(calls.between))
            ends.insert(0, f"(?={between})")
        name = f"(?P<name>{'|'.join(re.escape(quoted(name)) for name in names)})"
        fields[CALLS] = {
            "open_pattern": f"(?:{'|'.join(starts)}){name}{_loosely(calls.middle)}{_JSON_OBJECT}(?:{'|'.join(ends)})",
            "close_pattern": "",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
        }
    return {"start_anchor": "\0", "fields": fields}


def quoted(name: str) -> str:
    """Returns the name as it stands inside a JSON string."""
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _loosely(text: str) -> str:
    """Returns a pattern for the text with any amount of white space where it has some, and any id of a call."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", text))).replace(PROBE_ID, r"\w+")


@dataclass
class Parts:
    content: str = ""
    thoughts: str = ""
    calls: list[Call] = field(default_factory=list)


class Reader:
    """A call that is cut off, malformed or for no offered tool is content, as is all that follows it."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._names = reading, [tool["function"]["name"] for tool in reading.tools]
        self._parser: ResponseParser | None = ResponseParser(reading.template, reading.prefix, tools=reading.tools)
        self._text, self._settled = "", 0  # all so far, and how much of it has been sorted
        self._blanks: dict[str, str] = {}  # held back at the end of each part that has begun
        self._is_in_call = False
        self.calls, self.thoughts_end = 0, 0

    def read(self, text: str, finish_reason: str | None) -> Parts:
        parts = Parts()
        for line in text.splitlines(keepends=True):  # the parser drops the events of a text that it fails on
            self._text += line
            self._advance(parts, line)
        if finish_reason == "length" and self._is_in_call:
            self._parser = None
        if finish_reason:
            self._advance(parts, None)
            self._parser, self._settled = None, len(self._text)
        return parts

    def _advance(self, parts: Parts, line: str | None) -> None:
        try:
            if self._parser:
                for event in self._parser.finalize()[1] if line is None else self._parser.feed(line):
                    self._take(parts, event)
                return
        except (KeyError, TypeError, ValueError, RecursionError):
            self._parser = None
        parts.content += self._trimmed(CONTENT, self._text[self._settled :])
        self._settled = len(self._text)

    def _take(self, parts: Parts, event: ParserEvent) -> None:
        if event["field"] == CALLS:
            self._is_in_call = event["type"] != "region_close"
            if not self._is_in_call:
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    self._add_call(parts, call["function"]["name"], call["function"]["arguments"])
                self._settled = len(self._text)
        elif event["type"] == "region_chunk":
            for own in (event["text"], event["text"].lstrip()):  # white space before it may be the prompt's
                if (start := self._text.find(own, self._settled)) >= 0:
                    self._settled = start + len(own)
                    break
            if event["field"] == CONTENT:
                parts.content += self._trimmed(CONTENT, event["text"])
            else:
                parts.thoughts += self._trimmed(THOUGHTS, event["text"])
                self.thoughts_end = self._settled
        elif event["type"] == "region_close" and event["field"] != CONTENT:
            close = self._reading.template["fields"][event["field"]].get("close")
            if isinstance(close, str) and self._text.startswith(close, self._settled):
                self._settled = self.thoughts_end = self._settled + len(close)

    def _add_call(self, parts: Parts, name: str, arguments: object) -> None:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        known = [offered for offered in self._names if name in (offered, quoted(offered))]
        if not (known and isinstance(json.loads(text), dict) and text.encode()):
            raise ValueError("This is no call of an offered tool.")
        if self._reading.parallel or not self.calls:
            parts.calls.append(Call(self.calls, known[0], text))
            self.calls += 1

    def _trimmed(self, part: str, text: str) -> str:
        """Returns what can be shown of more text, so that the whole part has no white space at either end."""
        text = self._blanks[part] + text if part in self._blanks else text.lstrip()
        if text:
            self._blanks[part] = text[len(text.rstrip()) :]
        return text.rstrip()
