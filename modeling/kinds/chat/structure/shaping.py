"""Decides for one request which grammar its reply must follow, and how that reply is read."""

import functools
import json
from collections.abc import Collection
from dataclasses import replace

from modeling.kinds.chat.render import Renderer
from modeling.kinds.chat.request import ChatRequest
from modeling.kinds.chat.structure.asked import Asked
from modeling.kinds.chat.structure.grammar import ANY_TEXT, Grammar
from modeling.kinds.chat.structure.reader import CALLS, CONTENT, THOUGHTS, Reading, template_for
from modeling.kinds.chat.structure.syntax import HERMES, Syntax
from modeling.kinds.request import RequestError

OPENING_TOKENS = 32  # at the end of a prompt, in which a template may have begun the reply


class Shaper:
    def __init__(self, renderer: Renderer, ends: Collection[int]) -> None:
        self._renderer, self._ends = renderer, ends

    @functools.cached_property
    def syntax(self) -> Syntax:
        return Syntax.of(self._renderer, self._ends)

    def __call__(self, request: ChatRequest, asked: Asked) -> ChatRequest:
        syntax, tools, has_form = self.syntax, asked.tools, asked.must_call or asked.schema is not None
        is_constrained = has_form or asked.is_strict
        if tools and not (is_constrained or syntax.reads_calls):
            raise RequestError(
                ("tool_choice",), "must be required or a function: this model's own calls cannot be read"
            )
        if asked.is_strict and not (has_form or syntax.calls):
            problem = "must be required or a function for strict or allowed tools: this model writes no calls in JSON"
            raise RequestError(("tool_choice",), problem)
        if not (is_constrained or tools or syntax.thoughts or syntax.own):
            return request
        opening = self._renderer.tokenizer.backend_tokenizer.decode(request.prompt[-OPENING_TOKENS:], False)
        is_thinking, has_thought = (opening.rstrip().endswith(mark.strip()) for mark in syntax.thoughts or "\0\0")
        thoughts = None if has_thought else syntax.thoughts
        if syntax.own and not is_constrained:
            fields = {name: field for name, field in syntax.own["fields"].items() if tools or name != CALLS}
            if has_thought:
                fields.pop(THOUGHTS, None)
            if list(fields) == [CONTENT]:
                return request
            template, prefix = syntax.own | {"fields": fields}, "" if has_thought else opening
        else:
            names = [tool["function"]["name"] for tool in tools]
            template = template_for(syntax.calls or HERMES if names else None, names, thoughts)
            prefix = thoughts[0] if thoughts and is_thinking else ""
        marks = json.dumps(template, ensure_ascii=False).replace("\\", "")
        hidden = {id for text, id in self._renderer.controls.items() if text not in marks}
        reading = Reading(template, prefix, hidden, tools, asked.parallel)
        if not is_constrained:
            return replace(request, reading=reading)
        grammar = Grammar(self._renderer.added)
        start = f"({self._answer(grammar, asked)})"
        if thoughts and has_form:  # otherwise they are free text, like the content
            start = f"{grammar.thoughts(thoughts, is_thinking)} {start}"
        # Only its grammar may end such a reply.
        return replace(request, reading=reading, grammar=grammar.text(start), stop=(), min_tokens=0, ignore_eos=False)

    def _answer(self, grammar: Grammar, asked: Asked) -> str:
        calls = functools.partial(grammar.calls, self.syntax.calls or HERMES, asked.tools, asked.parallel)
        if asked.must_call:
            return calls()
        if asked.schema is not None:
            return grammar.json(asked.schema) + (f" | {calls()}" if asked.tools else "")
        marks = [mark.strip() for mark in self.syntax.thoughts or ()]
        tokens = " | ".join(f"<[{self._renderer.added[mark]}]>" for mark in marks if mark in self._renderer.added)
        before = f"({ANY_TEXT} ({tokens}))*" if tokens else ""  # free text matches no added token
        return f"{before} ({ANY_TEXT} | {calls(after_text=True)})"
