"""What OpenAI's two routes for text have in common: their parameters, and their replies, whole or as events."""

import time
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, ClassVar, Literal, cast

import pydantic_core
from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator, model_validator
from starlette.types import Receive, Scope, Send

from modeling.kinds.chat.pieces import ChatPiece, Delta, Usage
from modeling.kinds.chat.request import MAX_SAMPLES, MAX_STOP_CHARACTERS, MAX_STOPS, ChatBody
from modeling.kinds.request import RequestError, TooLongError
from serve.gateway.dispatch import Answer, ReplicaLostError
from serve.gateway.kinds.base import Exchange, InferenceRequest
from serve.gateway.wire import ApiError, InvalidError, Json

MAX_BIASES = 1024
# Parameters of OpenAI and vLLM that a route may lack, each with the value that asks for nothing.
NEUTRAL = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "stop_token_ids": [],
    "store": False,
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
    "use_beam_search": False,
    "verbosity": "medium",
}
# No value of these changes a reply.
HINTS = {"metadata", "prediction", "safety_identifier", "service_tier"}
HINTS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = Field(default=False, description="Each chunk has the usage so far.")
    include_obfuscation: Literal[False] | None = False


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
    min_tokens: int | None = Field(None, ge=0, description="No end token or stop string counts before so many.")
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=MAX_BIASES
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_nothing(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        neutral = {key: value for key, value in NEUTRAL.items() if key not in cls.model_fields}
        return {
            key: value for key, value in given.items() if key not in HINTS and value not in (None, neutral.get(key))
        }

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def body(self) -> ChatBody:
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise RequestError(("max_tokens",), "and max_completion_tokens differ: send one of them")
        own = {"model", "user", "stream_options", "max_completion_tokens", "messages", "top_logprobs"}
        body = cast(ChatBody, self.model_dump(exclude=own, exclude_none=True))
        return body | {"max_tokens": next(iter(limits), None)}

    def too_long(self, error: TooLongError) -> ApiError:
        return ApiError(400, "context_length_exceeded", f"{error}.")

    @abstractmethod
    def choice(self, delta: Delta, is_first: bool) -> dict[str, object]:
        """Returns the text and the log-probabilities, in this route's form."""

    async def respond(self, exchange: Exchange, headers: dict[str, str]) -> Response:
        answer, envelope = exchange.answer, exchange.envelope
        envelope |= {"id": exchange.request_id, "object": self.objects[self.stream], "created": int(time.time())}
        if self.stream:
            return _Events(self._events(answer, envelope), answer, headers)
        piece = await answer.whole()
        reply = envelope | {"usage": _usage(piece.usage)}
        if piece.candidates is not None:
            reply["x_candidates"] = piece.candidates
        return Json(reply | {"choices": [self._shaped(delta, True) for delta in piece.choices]}, headers=headers)

    def _shaped(self, delta: Delta, is_first: bool) -> dict[str, object]:
        return {"index": delta.index, **self.choice(delta, is_first), "finish_reason": delta.finish_reason}

    async def _events(self, answer: Answer[ChatPiece], envelope: dict[str, object]) -> AsyncGenerator[bytes, None]:
        begun, ended, options = set[int](), set[int](), self.stream_options
        try:
            async with aclosing(answer.pieces()) as pieces:
                async for piece in pieces:
                    chunks: list[dict[str, object]] = []
                    for delta in (delta for delta in piece.choices if delta.index not in ended):
                        chunks.append({"choices": [self._shaped(delta, delta.index not in begun)]})
                        if options.continuous_usage_stats:
                            chunks[-1]["usage"] = _usage(piece.usage)
                        begun.add(delta.index)
                        if delta.finish_reason:
                            ended.add(delta.index)
                    if piece.candidates is not None:
                        chunks[-1]["x_candidates"] = piece.candidates
                    if piece.is_last and options.include_usage:
                        chunks.append({"choices": [], "usage": _usage(piece.usage)})
                    if chunks:
                        yield b"".join(_event(pydantic_core.to_json(envelope | chunk)) for chunk in chunks)
        except RequestError as error:  # its status has been sent already
            yield _event(InvalidError((error.location, str(error))).openai_response().body)
        except (ApiError, ReplicaLostError):
            yield _event(ApiError(500, "server_error", "The reply was cut off by a failure.").openai_response().body)
        yield _event(b"[DONE]")


def _usage(usage: Usage) -> dict[str, object]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _event(data: bytes | memoryview) -> bytes:
    return b"data: %b\n\n" % bytes(data)


class _Events(StreamingResponse):
    def __init__(self, events: AsyncGenerator[bytes, None], answer: Answer[ChatPiece], headers: dict[str, str]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # nginx would hold the events back
        super().__init__(events, headers=headers | unbuffered, media_type="text/event-stream")
        self._generators = answer.rest, events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """However the client leaves, the generation ends with it."""
        async with aclosing(self._generators[0]), aclosing(self._generators[1]):
            await super().__call__(scope, receive, send)
