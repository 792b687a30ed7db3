"""Conversations to tokens, the same in training and in serving."""

import contextlib
import copy
import functools
import inspect
import os
import re
from dataclasses import dataclass
from typing import Any

import jinja2

from conf.errors import InputError
from modeling.families.encoders import is_encoder
from modeling.families.table import max_positions
from modeling.folder.source import Source
from modeling.kinds.chat.request import Message, Messages, TemplateVariables
from modeling.kinds.chat.structure.tools import ToolSupport, involves_tools
from modeling.kinds.request import RequestError, TooLongError
from modeling.network.loading import load_config, load_tokenizer
from modeling.tree.packing import Path

# For a model that has none.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}:\n{{ m.content }}"
    "{{ eos_token or '' if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
CHARACTERS_PER_TOKEN = 32  # text that is longer than this for each allowed token is refused without tokenising
DEFAULT_POSITIONS = 8192
MAX_DEPTH = 64  # of a tool, or of the arguments of a call
BREAK = "\ud800"  # no valid text holds half a surrogate pair


@dataclass(frozen=True)
class Turn:
    """Holds a prompt and a reply, as one path."""

    path: Path
    start: int  # of the reply

    @property
    def reply(self) -> Path:
        return self.path[self.start :]


class Renderer:
    def __init__(self, source: Source, template: str | None = None, classifier: bool = False) -> None:
        self.tokenizer, config = load_tokenizer(source), load_config(source, classifier).get_text_config()
        if is_encoder(config) and not classifier:
            raise InputError(f"{source.base} is an encoder, which writes no text: name a causal language model.")
        self.template = template or (None if self.tokenizer.chat_template else PLAIN_TEMPLATE)
        self.max_positions = max_positions(config, DEFAULT_POSITIONS)
        self.config, self.vocabulary = config, config.vocab_size
        self.configured_ends: int | list[int] | None = getattr(config, "eos_token_id", None)
        self._core = self.tokenizer.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()
        added = self.tokenizer.added_tokens_decoder
        self.added = {token.content: id for id, token in added.items()}
        self.controls = controls = {token.content: id for id, token in added.items() if token.special}
        self._control_start = re.compile(f"(?={'|'.join(map(re.escape, controls)) or BREAK}).", re.DOTALL)
        self._variables: TemplateVariables = {}
        self._tool_support = functools.cache(lambda: ToolSupport.of(self._applied))

    def using(self, variables: TemplateVariables | None) -> "Renderer":
        """Returns a renderer whose template also gets these variables."""
        if not variables:
            return self
        options = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        if taken := sorted(variables.keys() & {*options, "messages"}):
            raise RequestError(("chat_template_kwargs", taken[0]), "is not a variable of a template")
        twin = copy.copy(self)
        twin._variables = variables
        return twin

    def text(self, messages: Messages, open_reply: bool) -> str:
        messages, variables = self._guarded(messages), self._guarded(self._variables)
        if involves_tools(messages, variables):
            messages = self._tool_support().spelled_out(messages, variables)
        return self._applied(messages, variables, open_reply)

    def _applied(self, messages: Messages, variables: TemplateVariables, open_reply: bool = False) -> str:
        options = {"chat_template": self.template, "add_generation_prompt": open_reply, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(messages, **variables, **options)
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(("messages",), f"do not suit the model's chat template: {error}") from None

    def _guarded(self, value: object, depth: int = 0) -> Any:
        """Where a text spells a control token, a BREAK cuts it in two, so that it stays text."""
        if depth > MAX_DEPTH:
            raise RequestError(("messages",), f"are nested more than {MAX_DEPTH} deep")
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._guarded(item, depth + 1) for item in value]
        return self._control_start.sub(rf"\g<0>{BREAK}", value) if isinstance(value, str) else value

    def tokens(self, text: str) -> Path:
        """Tokenises rendered text. The template supplies any first token, so the tokenizer adds none."""
        return tuple(id for part in text.split(BREAK) for id in self._core.encode(part, add_special_tokens=False).ids)

    def within(self, text: str, limit: int, field: str = "messages") -> Path:
        path = self.tokens(text) if len(text) <= CHARACTERS_PER_TOKEN * limit else None
        if path is None or len(path) > limit:
            size = f"{len(text):,} characters" if path is None else f"{len(path):,} tokens"
            raise TooLongError((field,), f"is too long: it has {size}, and there is room for {limit:,} tokens")
        return path

    def prompt(self, messages: Messages, limit: int) -> Path:
        return self.within(self.text(messages, open_reply=True), limit)

    def raw(self, text: str, limit: int) -> Path:
        """Tokenises a prompt that the caller wrote whole, control tokens included. It gets at most one first token."""
        first = self._core.encode("").ids[:1]
        if first == [self.tokenizer.bos_token_id] and not text.startswith(self.tokenizer.bos_token):
            return (*first, *self.within(text, limit - 1, "prompt"))
        return self.within(text, limit, "prompt")

    def document(self, text: str) -> Turn:
        """Returns a plain text and the token that ends it. All but its first token is the reply."""
        path, end = self.raw(text, self.max_positions - 1), self.tokenizer.eos_token_id
        return Turn(path if end is None or (path[1:] and path[-1] == end) else (*path, end), 1)

    def end_of_turn(self) -> int | None:
        """Returns the first control token after a reply. A template that puts none there has one open the next turn."""
        question: Message = {"role": "user", "content": "FirstQuestion"}
        exchange: Messages = [question, {"role": "assistant", "content": "FirstReply"}]
        for messages in (exchange, [*exchange, question]):
            with contextlib.suppress(RequestError):  # a template may need more than this
                after = self.text(messages, open_reply=False).partition("FirstReply")[2].partition("FirstQuestion")[0]
                if found := [token for token in self.tokens(after) if token in self.controls.values()]:
                    return found[0]
        return None

    def turn(self, messages: Messages) -> Turn:
        """Renders the last message as the reply to the others, with whatever the template ends it with."""
        path = self.within(self.text(messages, open_reply=False), self.max_positions)
        start = len(os.path.commonprefix([self.prompt(messages[:-1], self.max_positions), path]))  # noqa: RUF071
        if not 0 < start < len(path):
            raise RequestError(("messages",), "do not suit the model's chat template: it does not add a reply's text")
        return Turn(path, start)
