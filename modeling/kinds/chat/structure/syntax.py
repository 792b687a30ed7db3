"""How a model writes calls and thoughts, as its own chat template shows on a made-up conversation."""

import contextlib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass

from modeling.kinds.chat.render import Renderer
from modeling.kinds.chat.structure.tools import PROBE_CALLS, PROBE_TOOLS, PROBE_VALUE, QUESTION, probe_reply
from modeling.kinds.request import RequestError
from modeling.private.transformers_api import ResponseTemplate, parse_response, response_template_of

THINK = "<think>", "</think>"
_ARGUMENTS = rf'\{{\s*"probe_key"\s*:\s*"{PROBE_VALUE}"\s*\}}'


@dataclass(frozen=True)
class CallSyntax:
    """Calls read: `first`, a name, `middle`, a JSON object; then `between` and the next name, or else `last`."""

    first: str
    middle: str
    between: str | None  # None for a model that makes one call at a time
    last: str


HERMES = CallSyntax(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


@dataclass(frozen=True)
class Syntax:
    calls: CallSyntax | None  # None where arguments are not written as JSON
    thoughts: tuple[str, str] | None  # what opens and closes them
    own: ResponseTemplate | None  # that of the model or of transformers, if it reads what the chat template writes

    @classmethod
    def of(cls, renderer: Renderer, ends: Collection[int]) -> "Syntax":
        own = response_template_of(renderer.tokenizer, renderer.config)
        thoughts, texts = _thought_marks(own, renderer), []
        end_texts = [text for text, id in renderer.controls.items() if id in ends]
        with contextlib.suppress(RequestError):
            prompt = (offering := renderer.using({"tools": PROBE_TOOLS})).text([QUESTION], open_reply=True)
            for count in (1, 2):
                whole = offering.text([QUESTION, probe_reply(count)], open_reply=False)
                text = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
                texts.append(text[: min((text.index(end) for end in end_texts if end in text), default=None)])
        calls = _call_syntax(*((text.rpartition(thoughts[1])[2] if thoughts else text).strip() for text in texts))
        # For the Hermes form, transformers' template would end a call at a closing tag inside its arguments.
        is_usable = own and texts and calls != HERMES and _reads_back(own, prompt, texts[0])
        return cls(calls, thoughts, own if is_usable else None)

    @property
    def reads_calls(self) -> bool:
        """Returns whether a call is understood that the model writes of its own accord."""
        return bool(self.calls or self.own)


def _thought_marks(own: ResponseTemplate | None, renderer: Renderer) -> tuple[str, str] | None:
    fields = own["fields"] if own else {}
    field = fields.get("reasoning_content") or fields.get("thinking") or {}
    start, end = field.get("open"), field.get("close")
    marks = (start, end) if isinstance(start, str) and isinstance(end, str) else THINK
    template = str(renderer.template or renderer.tokenizer.chat_template)
    return marks if marks[1].strip() in template or marks[1].strip() in renderer.added else None


def _reads_back(own: ResponseTemplate, prompt: str, reply: str) -> bool:
    try:
        [call] = (message := parse_response(reply, own, prefix=prompt, tools=PROBE_TOOLS))["tool_calls"]
        is_same = all(call["function"][key] == value for key, value in PROBE_CALLS[0]["function"].items())
        return is_same and not message.get("content")  # it has the prompt, if the start of the reply was not found
    except (KeyError, TypeError, ValueError):
        return False


def _call_syntax(one: str = "", two: str = "") -> CallSyntax | None:
    if not (single := re.fullmatch(f"(.+?)first_tool(.+?){_ARGUMENTS}(.*)", one, re.DOTALL)):
        return None
    first, middle, last = single.groups()
    if "first_tool" in middle + last:
        return None
    call = f"_tool{re.escape(middle)}{_ARGUMENTS}"
    double = re.fullmatch(f"{re.escape(first)}first{call}(.+?)second{call}{re.escape(last)}", two, re.DOTALL)
    return CallSyntax(first, middle, double[1] if double else None, last)
