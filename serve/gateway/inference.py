"""The routes that a model's users call."""

import asyncio
import functools
from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from conf.errors import CheckError, InputError
from load_tests.traffic.base import CHECK_HEADER, SUBMISSION_HEADER
from modeling.kinds.request import RequestError
from registry.artifacts import Artifacts
from registry.preferences import Preferences
from registry.store import Registry
from registry.submission import Submission
from serve.gateway.access import Keys, Signer, refuse_other_origins
from serve.gateway.dispatch import Dispatcher, Visit
from serve.gateway.kinds.base import Exchange, InferenceRequest, defaults_of, request_types
from serve.gateway.metrics import CLIENT_LEFT
from serve.gateway.wire import ApiError, InvalidError, Json, documented, read

USER_HEADER = "x-seatrial-user"
STORAGE_S = 2  # how long a list of models waits for their files


class Feedback(BaseModel):
    """A `request_id` with a `thumb`, or the request ids of a `winner` and a `loser`."""

    request_id: str | None = None
    thumb: Literal["up", "down"] | None = None
    winner: str | None = None
    loser: str | None = None


def _model(name: str, submission: Submission) -> dict[str, object]:
    return {"id": name, "object": "model", "created": int(submission.created_at), "owned_by": "seatrial"}


def inference_routes(dispatcher: Dispatcher, registry: Registry, artifacts: Artifacts, keys: Keys) -> APIRouter:
    router, signer, preferences = APIRouter(), Signer(registry.secret()), Preferences(registry.engine)

    def add_route(kind: str, schema: type[InferenceRequest]) -> None:
        @router.post(
            schema.route, name=schema.operation, description=schema.description, openapi_extra=documented(schema)
        )
        async def infer(request: Request) -> Response:
            is_check = signer.is_secret(request.headers.get(CHECK_HEADER))
            request.state.visit = visit = Visit("", kind, {}, is_check=is_check)  # by this, an error is counted
            if not is_check:
                keys.allow_inference(request)
            given = await read(request, schema, schema.takes_pictures)
            visit.model = given.model
            visit.user = request.headers.get(USER_HEADER) or (None if given.user is None else str(given.user))
            try:
                visit.body = given.body()
                answer = await dispatcher.answer(visit)
            except RequestError as error:
                raise given.refusal(error) from None
            except asyncio.CancelledError:
                dispatcher.metrics.count_status(visit.submission, is_check, CLIENT_LEFT)
                raise
            request_id = signer.request_id(answer.submission.id)
            headers = {given.id_header: request_id, SUBMISSION_HEADER: answer.submission.id}
            return await given.respond(Exchange(answer, visit.body, request_id, is_check, preferences), headers)

    for kind, schema in request_types():
        add_route(kind, schema)

    @functools.lru_cache(maxsize=1024)
    def stored_defaults(id: str, kind: str | None) -> dict[str, object]:
        return {f"x_{field}": value for field, value in defaults_of(id, kind, artifacts).items()}

    async def defaults(submission: Submission) -> dict[str, object]:
        try:
            return await asyncio.wait_for(asyncio.to_thread(stored_defaults, submission.id, submission.kind), STORAGE_S)
        except (CheckError, InputError, TimeoutError):  # its replicas go on serving, so it stays on the list
            return {}

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        """Names and deployed ids: under `models` for System One clients, under `data` for OpenAI's."""
        keys.allow_inference(request)
        routes = dispatcher.routes
        entries = [(name, ", ".join(s.id for s in group), group[-1]) for name, group in routes.by_name.items()]
        entries += [(s.id, f"{s.name} in {s.precision.upper()}", s) for s in routes.live]
        own = dict(zip([s.id for s in routes.live], await asyncio.gather(*map(defaults, routes.live)), strict=True))
        return Json(
            {
                "models": [
                    {
                        "name": name,
                        "description": text,
                        "release_date": datetime.fromtimestamp(s.created_at, UTC).date(),
                        **own[s.id],
                    }
                    for name, text, s in entries
                ],
                "object": "list",
                "data": [_model(name, s) | own[s.id] for name, _, s in entries],
            }
        )

    @router.get("/v1/models/{model}")
    async def model(model: str, request: Request) -> Response:
        """One name or deployed id, for OpenAI's clients."""
        keys.allow_inference(request)
        routes = dispatcher.routes
        if not (group := [routes.by_id[model]] if model in routes.by_id else routes.by_name.get(model)):
            raise ApiError(404, "model_not_found", f"No model {model[:80]!r} is deployed.")
        return Json(_model(model, group[-1]) | await defaults(group[-1]))

    def vote(feedback: Feedback) -> None:
        if feedback.request_id and feedback.thumb and not (feedback.winner or feedback.loser):
            sides = [feedback.request_id, None] if feedback.thumb == "up" else [None, feedback.request_id]
        elif feedback.winner and feedback.loser and not (feedback.request_id or feedback.thumb):
            sides = [feedback.winner, feedback.loser]
        else:
            raise InvalidError(((), "Send request_id and thumb, or winner and loser."))
        winner, loser = ids = [side and signer.submission_of(side) for side in sides]
        if any(side and not id for side, id in zip(sides, ids, strict=True)):
            raise ApiError(404, "request_not_found", "This service gave out no such request id.")
        names = {registry.get(id).name for id in ids if id}
        key, name = " ".join(sorted(filter(None, sides))), names.pop()
        paired = not names and sides[0] != sides[1] and preferences.pair(key, name, *sides)
        if winner != loser and not names:
            registry.vote(key, name, winner, loser)
        elif not paired:
            problem = "A preference compares two submissions of one name, or two kept replies to the same messages."
            raise InvalidError(((), problem))

    @router.post("/v1/feedback", openapi_extra=documented(Feedback))
    async def feedback(request: Request) -> Response:
        """A vote. A second one on the same requests replaces the first."""
        keys.allow_inference(request)
        if not keys.inference and "origin" in request.headers:
            refuse_other_origins(request)
        await asyncio.to_thread(vote, await read(request, Feedback))
        return Json({"recorded": True})

    return router
