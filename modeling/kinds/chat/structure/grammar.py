"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence

from modeling.kinds.chat.request import JsonSchema, Tool
from modeling.kinds.chat.structure.reader import quoted
from modeling.kinds.chat.structure.syntax import CallSyntax
from modeling.kinds.chat.structure.tools import PROBE_ID

ANY_TEXT = r"/(.|\n)*/"
NO_ARGUMENTS: JsonSchema = {"properties": {}, "additionalProperties": False}
# These replace any options in a schema, which could turn its checks off. Free white space lets a model go on for ever.
OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Collects rules. Each method returns an expression that can stand in another."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added, self._rules = added_tokens, list[str]()

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def json(self, schema: JsonSchema) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': OPTIONS})}")

    def thoughts(self, marks: tuple[str, str], have_begun: bool) -> str:
        rest = f'{self._up_to(marks[1].strip())} "\\n"~0..2'
        return rest if have_begun else f"({self._literal(marks[0].strip())} {rest})?"

    def calls(self, syntax: CallSyntax, tools: Sequence[Tool], several: bool, after_text: bool = False) -> str:
        named = [
            self._literal(quoted(function["name"]) + syntax.middle)
            + f" {self.json((function.get('parameters') or NO_ARGUMENTS) | {'type': 'object'})}"
            for function in (tool["function"] for tool in tools)
        ]
        call = self._rule(" | ".join(named))
        first = self._up_to(syntax.first) if after_text else self._literal(syntax.first)
        more = f"({self._literal(syntax.between)} {call})*" if several and syntax.between else ""
        return f"{first} {call} {more} {self._literal(syntax.last)}"

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        return " ".join(map(self._symbol, self._parts(text)))

    def _up_to(self, text: str) -> str:
        """Returns an expression for any text, up to and with the first place where it has this one."""
        start, *rest = self._parts(text)
        if start in self._added:
            return f"{ANY_TEXT} {self._literal(text)}"
        return " ".join([self._rule(f"{ANY_TEXT} {self._symbol(start)}", "[lazy]"), *map(self._symbol, rest)])

    def _parts(self, text: str) -> list[str]:
        apart = sorted((token for token in (*self._added, PROBE_ID) if token in text), key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, apart))})", text) if apart else [text]))

    def _symbol(self, part: str) -> str:
        if part in self._added:
            return f"<[{self._added[part]}]>"
        return "/[a-zA-Z0-9]{9}/" if part == PROBE_ID else json.dumps(part, ensure_ascii=False)
