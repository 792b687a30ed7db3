"""OpenAI's two routes for text: the next message of a conversation, and how a text goes on."""

import asyncio
import random
import string
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Literal, cast

from fastapi import Response
from pydantic import Field, StrictInt

from modeling.kinds.chat.pieces import Call, ChatPiece, Delta, Logprob
from modeling.kinds.chat.request import MAX_PROMPTS, MAX_TOP_LOGPROBS, ChatBody, parse_messages
from modeling.kinds.chat.structure.asked import Asked
from modeling.kinds.request import RequestError
from serve.gateway.kinds.base import Exchange
from serve.gateway.kinds.text import TextRequest


class ChatRequest(TextRequest):
    route = "/v1/chat/completions"
    operation = "chat"
    description = "The assistant's next message."
    objects = "chat.completion", "chat.completion.chunk"
    messages: list[object] = Field(description="Each a `role` (system, developer, user, assistant or tool) and more.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[object] | None = Field(None, description="The functions that the model may call.")
    tool_choice: str | dict[str, object] | None = Field(None, description="none, auto, required, or a function.")
    parallel_tool_calls: bool | None = None
    response_format: dict[str, object] | None = Field(None, description="Its `type`: text, json_object or json_schema.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, object] | None = Field(None, description="Variables for the chat template.")

    def body(self) -> ChatBody:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(("top_logprobs",), "needs logprobs=true")
        logprobs = self.top_logprobs if self.logprobs else None
        Asked.of(body := super().body())  # so that no replica is asked in vain
        return body | {"messages": parse_messages(self.messages), "logprobs": logprobs}

    async def respond(self, exchange: Exchange, headers: dict[str, str]) -> Response:
        if exchange.answer.submission.settings.chat.keep_text and not (exchange.is_check or self.tools):
            exchange = replace(exchange, answer=replace(exchange.answer, watch=_text_keeper(exchange)))
        return await super().respond(exchange, headers)

    def choice(self, delta: Delta, is_first: bool) -> dict[str, object]:
        message: dict[str, object] = {"role": "assistant", "refusal": None} if is_first else {}
        message["content"] = delta.text or (None if delta.calls else "")
        if delta.thoughts:
            message["reasoning_content"] = delta.thoughts
        if delta.calls:
            message["tool_calls"] = [self._call(call) for call in delta.calls]
        content = [_entry(e) | {"top_logprobs": [*map(_entry, e.top_logprobs)]} for e in delta.logprobs or ()]
        return {
            "delta" if self.stream else "message": message,
            "logprobs": {"content": content, "refusal": None} if self.logprobs else None,
        }

    def _call(self, call: Call) -> dict[str, object]:
        id = "".join(random.choices(string.ascii_letters + string.digits, k=9))  # Mistral's templates take no other
        place = {"index": call.index} if self.stream else {}
        return {**place, "id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _entry(found: Logprob) -> dict[str, object]:
    is_whole = found.token and "\ufffd" not in found.token  # or it is a part of a character
    return {"token": found.token, "logprob": found.logprob, "bytes": [*found.token.encode()] if is_whole else None}


def _text_keeper(exchange: Exchange) -> Callable[[ChatPiece], Awaitable[None]]:
    """Returns what collects the first reply's text, and stores it for a vote once it is whole."""
    messages, id, parts = cast(ChatBody, exchange.body)["messages"], exchange.answer.submission.id, list[str]()

    async def keep(piece: ChatPiece) -> None:
        parts.extend(delta.text for delta in piece.choices if delta.index == 0)
        if piece.is_last:
            await asyncio.to_thread(exchange.preferences.keep, exchange.request_id, id, messages, "".join(parts))

    return keep


class CompletionRequest(TextRequest):
    route = "/v1/completions"
    operation = "complete"
    description = "How a text goes on. No chat template is applied."
    objects = "text_completion", "text_completion"
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] = Field(description="Texts, or their token ids.")
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = Field(False, description="The reply begins with the prompt, and has its log-probabilities too.")

    def body(self) -> ChatBody:
        body, prompt = super().body(), self.prompt
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return body
        if len(prompt) > MAX_PROMPTS:
            raise RequestError(("prompt",), f"may hold {MAX_PROMPTS} prompts")
        if self.return_scores and prompt[1:]:
            raise RequestError(("return_scores",), "needs a single prompt")
        del body["prompt"]
        return body | {"prompts": cast(list[str] | list[list[int]], prompt)}

    def choice(self, delta: Delta, is_first: bool) -> dict[str, object]:
        if (tokens := delta.logprobs) is None:
            return {"text": delta.text, "logprobs": None}
        logprobs = {
            "tokens": [entry.token for entry in tokens],
            "token_logprobs": [entry.logprob for entry in tokens],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry.top_logprobs) for entry in tokens],
            "text_offset": [entry.offset for entry in tokens],
        }
        return {"text": delta.text, "logprobs": logprobs}


def _by_text(likeliest: list[Logprob]) -> dict[str, float | None]:
    """Parts of characters all have the same text, and then the likeliest of them is kept."""
    found: dict[str, float | None] = {}
    for entry in likeliest:
        found.setdefault(entry.token, entry.logprob)
    return found
