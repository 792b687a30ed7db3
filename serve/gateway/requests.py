"""What each kind of model is asked over HTTP, and what of it reaches a replica."""

import secrets
from abc import abstractmethod
from typing import Any, ClassVar, Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from modeling.decision.request import parse_request
from modeling.image.request import MAX_IMAGES, MAX_SEED
from modeling.request import TooLongError
from serve.gateway.dispatch import Answer
from serve.gateway.wire import ApiError, Json
from serve.routing import DEFAULT_ALIAS


class Asked(BaseModel):
    kind: ClassVar[str]
    id_header: ClassVar[str]  # where its protocol's clients look for the request id
    model: str = Field(DEFAULT_ALIAS, description="A name or a submission's id.")
    user: Any = Field(None, description="The same user keeps getting the same submission of a name.")

    @abstractmethod
    def body(self) -> dict[str, Any]: ...

    async def respond(self, answer: Answer, envelope: dict[str, Any], headers: dict[str, str]) -> Response:
        return Json(envelope | await answer.whole(), headers=headers)

    def too_long(self, error: TooLongError) -> ApiError:
        return ApiError(413, "request_too_large", f"{error}.")


class SystemOneRequest(Asked):
    kind = "decision"
    id_header = "x-typesafe-request-id"
    state: Any = Field(description="A string, an object or an array.")
    questions: dict[str, Any] = Field(description="By id: a `type`, `instructions` and `criteria` each.")
    assets: Any = Field(None, description="Refused: models take text only.")

    def body(self) -> dict[str, Any]:
        return parse_request(dict(self)).wire()


class ImagesRequest(Asked):
    model_config = ConfigDict(extra="forbid")  # what is not supported is refused by name
    kind = "image"
    id_header = "x-request-id"
    prompt: str
    n: int | None = Field(None, ge=1, le=MAX_IMAGES)
    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Of the first picture; the next get the next ones.")
    size: str | None = Field(None, description="The model's own, or `auto`.")
    response_format: Literal["b64_json"] | None = None
    output_format: Literal["png"] | None = None
    quality: Literal["auto", "standard"] | None = None
    stream: Literal[False] | None = None

    def body(self) -> dict[str, Any]:
        seed = secrets.randbits(32) if self.seed is None else self.seed
        return {"prompt": self.prompt, "n": self.n or 1, "seed": seed, "size": self.size or "auto"}
