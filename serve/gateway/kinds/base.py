"""What the gateway needs to know about one route of a kind of model."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import ClassVar

from fastapi import Response
from pydantic import BaseModel, Field

from conf.body import Body
from conf.kinds import kinds
from modeling.kinds.request import RequestError, TooLongError
from registry.artifacts import Artifacts
from registry.preferences import Preferences
from serve.gateway.dispatch import Answer
from serve.gateway.wire import ApiError, InvalidError, Json
from serve.policy.routing import DEFAULT_ALIAS


@dataclass(frozen=True)
class Exchange:
    """Holds one request that a submission has begun to answer."""

    answer: Answer
    body: Body
    request_id: str
    is_check: bool  # Seatrial's own stress check sent it
    preferences: Preferences

    @property
    def envelope(self) -> dict[str, object]:
        """Returns the fields that every reply starts with."""
        submission = self.answer.submission
        return {"model": submission.name, "x_submission": submission.id, "x_request_id": self.request_id}


class InferenceRequest(BaseModel):
    route: ClassVar[str]
    operation: ClassVar[str]  # its name in the OpenAPI document
    description: ClassVar[str]
    id_header: ClassVar[str] = "x-request-id"  # where its protocol's clients look for the request id
    has_openai_errors: ClassVar[bool] = True
    takes_pictures: ClassVar[bool] = False
    model: str = Field(DEFAULT_ALIAS, description="A name or a submission's id.")
    user: object = Field(None, description="The same user keeps getting the same submission of a name.")

    @classmethod
    def defaults(cls, content: Callable[[str], bytes | None]) -> dict[str, object]:
        """Returns the fields that a model fills in where a request leaves them out. `content` reads its files."""
        return {}

    @abstractmethod
    def body(self) -> Body:
        """Returns what of the request reaches a replica. Raises RequestError."""

    async def respond(self, exchange: Exchange, headers: dict[str, str]) -> Response:
        return Json(exchange.envelope | (await exchange.answer.whole()).to_json(), headers=headers)

    def refusal(self, error: RequestError) -> ApiError:
        return self.too_long(error) if isinstance(error, TooLongError) else InvalidError((error.location, str(error)))

    def too_long(self, error: TooLongError) -> ApiError:
        return ApiError(413, "request_too_large", f"{error}.")


def request_types() -> list[tuple[str, type[InferenceRequest]]]:
    """Returns the request of each route, with the name of its kind."""
    return [(kind, resolve_name(name)) for kind, entry in kinds().items() for name in entry.requests]


def defaults_of(id: str, kind: str | None, artifacts: Artifacts) -> dict[str, object]:
    """Returns the fields that a submission's model fills in by itself. Raises CheckError if its files are away."""
    schema = next(schema for name, schema in request_types() if name == kind)
    return schema.defaults(lambda name: artifacts.read_if_there(id, name))
