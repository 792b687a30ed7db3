"""OpenAI's two routes for text: their parameters, and their replies, whole or as server-sent events."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, ClassVar, cast

import pydantic_core
from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator
from starlette.types import Receive, Scope, Send

from modeling.kinds.chat.pieces import ChatPiece, Delta, Logprob
from modeling.kinds.chat.request import (
    MAX_SAMPLES,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    MAX_TOP_LOGPROBS,
    ChatBody,
    parse_messages,
)
from modeling.kinds.request import RequestError, TooLongError
from serve.gateway.dispatch import Answer, ReplicaLostError
from serve.gateway.kinds.base import Exchange, InferenceRequest
from serve.gateway.wire import ApiError, Json

# Parameters that are not supported, each with the value that asks for nothing. Many clients send that anyway.
NEUTRAL = {
    "echo": False,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "store": False,
    "tool_choice": "none",
    "tools": [],
}


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")
    include_usage: bool = False


class TextRequest(InferenceRequest):
    """A parameter that is left out takes the submission's default."""

    model_config = ConfigDict(extra="forbid")
    objects: ClassVar[tuple[str, str]]  # the protocol's names for a whole reply, and for a chunk

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1, description="The same as `max_tokens`.")
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 or -1 for no limit.")
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10, description="As in transformers; 1 for none.")
    stop: list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]] | None = Field(None, max_length=MAX_STOPS)
    seed: int | None = None
    n: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    best_of: int | None = Field(None, ge=1, le=MAX_SAMPLES, description="Samples, of which the `n` best are returned.")
    return_scores: bool = Field(False, description="Adds every sample and its score, as `x_candidates`.")
    ignore_eos: bool = Field(False, description="Goes on to `max_tokens` past the end of a turn, for load tests.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    metadata: dict[str, str] | None = Field(None, description="Ignored.")

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_nothing(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, NEUTRAL.get(key))}

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def body(self) -> ChatBody:
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise RequestError(("max_tokens",), "and max_completion_tokens differ: send one of them")
        own = {"model", "user", "metadata", "stream_options", "max_completion_tokens", "messages", "top_logprobs"}
        body = cast(ChatBody, self.model_dump(exclude=own, exclude_none=True))
        return body | {"max_tokens": next(iter(limits), None)}

    def too_long(self, error: TooLongError) -> ApiError:
        return ApiError(400, "context_length_exceeded", f"{error}.")

    @abstractmethod
    def choice(self, delta: Delta, is_first: bool) -> dict[str, object]:
        """Returns the text and the log-probabilities, in this route's form."""

    async def respond(self, exchange: Exchange, headers: dict[str, str]) -> Response:
        answer, envelope = exchange.answer, exchange.envelope
        if "messages" in exchange.body and answer.submission.settings.chat.keep_text and not exchange.is_check:
            answer = replace(answer, watch=_text_keeper(exchange))
        envelope |= {"id": exchange.request_id, "object": self.objects[self.stream], "created": int(time.time())}
        if self.stream:
            return _Events(self._events(answer, envelope), answer, headers)
        piece = await answer.whole()
        reply = envelope | {"usage": piece.usage}
        if piece.candidates is not None:
            reply["x_candidates"] = piece.candidates
        return Json(reply | {"choices": [self._shaped(delta, True) for delta in piece.choices]}, headers=headers)

    def _shaped(self, delta: Delta, is_first: bool) -> dict[str, object]:
        return {"index": delta.index, **self.choice(delta, is_first), "finish_reason": delta.finish_reason}

    async def _events(self, answer: Answer[ChatPiece], envelope: dict[str, object]) -> AsyncGenerator[bytes, None]:
        begun, ended = set[int](), set[int]()
        try:
            async with aclosing(answer.pieces()) as pieces:
                async for piece in pieces:
                    chunks: list[dict[str, object]] = []
                    for delta in (delta for delta in piece.choices if delta.index not in ended):
                        chunks.append({"choices": [self._shaped(delta, delta.index not in begun)]})
                        begun.add(delta.index)
                        if delta.finish_reason:
                            ended.add(delta.index)
                    if piece.candidates is not None:
                        chunks[-1]["x_candidates"] = piece.candidates
                    if piece.usage and self.stream_options.include_usage:
                        chunks.append({"choices": [], "usage": piece.usage})
                    if chunks:
                        yield b"".join(_event(pydantic_core.to_json(envelope | chunk)) for chunk in chunks)
        except (ApiError, ReplicaLostError):  # its status has been sent already
            yield _event(ApiError(500, "server_error", "The reply was cut off by a failure.").openai_response().body)
        yield _event(b"[DONE]")


def _text_keeper(exchange: Exchange) -> Callable[[ChatPiece], Awaitable[None]]:
    """Returns what collects the first reply's text, and stores it for a vote once it is whole."""
    messages, id, parts = cast(ChatBody, exchange.body)["messages"], exchange.answer.submission.id, list[str]()

    async def keep(piece: ChatPiece) -> None:
        parts.extend(delta.text for delta in piece.choices if delta.index == 0)
        if piece.is_last:
            await asyncio.to_thread(exchange.preferences.keep, exchange.request_id, id, messages, "".join(parts))

    return keep


def _event(data: bytes | memoryview) -> bytes:
    return b"data: %b\n\n" % bytes(data)


class _Events(StreamingResponse):
    def __init__(self, events: AsyncGenerator[bytes, None], answer: Answer[ChatPiece], headers: dict[str, str]) -> None:
        super().__init__(events, headers=headers | {"Cache-Control": "no-cache"}, media_type="text/event-stream")
        self._generators = answer.rest, events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """However the client leaves, the generation ends with it."""
        async with aclosing(self._generators[0]), aclosing(self._generators[1]):
            await super().__call__(scope, receive, send)


class ChatRequest(TextRequest):
    route = "/v1/chat/completions"
    operation = "chat"
    description = "The assistant's next message."
    objects = "chat.completion", "chat.completion.chunk"
    messages: list[object] = Field(
        description="Each a `role` (system, developer, user or assistant) and its `content`."
    )
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def body(self) -> ChatBody:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(("top_logprobs",), "needs logprobs=true")
        logprobs = self.top_logprobs if self.logprobs else None
        return super().body() | {"messages": parse_messages(self.messages), "logprobs": logprobs}

    def choice(self, delta: Delta, is_first: bool) -> dict[str, object]:
        def entry(found: Logprob) -> dict[str, object]:
            is_whole = found.token and "\ufffd" not in found.token  # or it is a part of a character
            return {
                "token": found.token,
                "logprob": found.logprob,
                "bytes": [*found.token.encode()] if is_whole else None,
            }

        content = [entry(e) | {"top_logprobs": [*map(entry, e.top_logprobs)]} for e in delta.logprobs or ()]
        message = {"role": "assistant", "content": delta.text} if is_first else {"content": delta.text}
        return {
            "delta" if self.stream else "message": message,
            "logprobs": {"content": content} if self.logprobs else None,
        }


class CompletionRequest(TextRequest):
    route = "/v1/completions"
    operation = "complete"
    description = "How a text goes on. No chat template is applied."
    objects = "text_completion", "text_completion"
    prompt: str | list[StrictInt] = Field(description="A text, or its token ids.")
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: object) -> object:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if prompt[1:]:
            raise ValueError("several in one request are not supported: send a request for each")
        return prompt[0]

    def choice(self, delta: Delta, is_first: bool) -> dict[str, object]:
        if (tokens := delta.logprobs) is None:
            return {"text": delta.text, "logprobs": None}
        logprobs = {
            "tokens": [entry.token for entry in tokens],
            "token_logprobs": [entry.logprob for entry in tokens],
            "top_logprobs": [{e.token: e.logprob for e in entry.top_logprobs} for entry in tokens],
            "text_offset": [entry.offset for entry in tokens],
        }
        return {"text": delta.text, "logprobs": logprobs}
