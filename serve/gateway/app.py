"""The gateway's routes as one ASGI application. It needs no cluster."""

import asyncio
import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from conf.errors import CheckError, InputError, OutageError
from conf.kinds import kinds
from registry.database import AWAY
from registry.store import UnknownSubmissionError
from serve.control.fleet import Fleet, WrongStatusError
from serve.gateway.access import Keys
from serve.gateway.admin import Act, admin_routes
from serve.gateway.dispatch import RETRY_AFTER, Dispatcher
from serve.gateway.inference import inference_routes
from serve.gateway.kinds.base import request_types
from serve.gateway.metrics import SHOWN
from serve.gateway.peers import Peers
from serve.gateway.wire import ApiError, Json

PAGE = Path(__file__).parent.parent / "page"
PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"}

_ERRORS: dict[type[Exception], tuple[int, str]] = {
    UnknownSubmissionError: (404, "submission_not_found"),
    WrongStatusError: (409, "wrong_status"),
    InputError: (400, "invalid_request"),
    OutageError: (503, "unavailable"),
    CheckError: (409, "check_failed"),
}


def create_app(fleet: Fleet, dispatcher: Dispatcher, keys: Keys, act: Act, peers: Peers | None = None) -> FastAPI:
    app = FastAPI(title="Seatrial", docs_url=None, redoc_url=None)  # those two pages load outside scripts
    app.include_router(inference_routes(dispatcher, fleet.registry, fleet.artifacts, keys))
    app.include_router(admin_routes(fleet, dispatcher, keys, act))

    @app.get("/health")
    @app.get("/healthz")
    async def health() -> Response:
        return Json({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        keys.allow_inference(request)
        submissions = None
        if peers:
            await peers.sync()
        with contextlib.suppress(*AWAY):
            submissions = await asyncio.to_thread(fleet.registry.find, SHOWN)
        return Response(dispatcher.metrics.render(submissions), media_type=CONTENT_TYPE_LATEST)

    def serve_file(route: str, path: Path) -> None:
        app.add_route(route, lambda _: FileResponse(path, headers=PAGE_HEADERS), include_in_schema=False)

    serve_file("/", PAGE / "index.html")
    for asset in (*PAGE.glob("*.js"), *PAGE.glob("*.css")):
        serve_file(f"/{asset.name}", asset)
    forms = {kind: entry.form for kind, entry in kinds().items() if entry.form}
    for kind, path in forms.items():
        serve_file(f"/forms/{kind}.js", path)
    app.add_route("/forms.js", lambda _: _index_of_forms(forms), include_in_schema=False)

    openai_routes = {schema.route for _, schema in request_types() if schema.has_openai_errors}

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, "invalid_request", error.detail, dict(error.headers or {}))
        elif isinstance(error, AWAY):
            error = ApiError(503, "unavailable", "The registry's database is away.", RETRY_AFTER)
        elif not isinstance(error, ApiError):
            status, name = next(reply for kind, reply in _ERRORS.items() if isinstance(error, kind))
            error = ApiError(status, name, str(error), RETRY_AFTER if status == 503 else None)
        is_openai = request.url.path in openai_routes or request.url.path.startswith("/v1/models/")
        response = error.openai_response() if is_openai else error.response()
        if visit := getattr(request.state, "visit", None):
            dispatcher.metrics.count_status(visit.submission, visit.is_check, response.status_code)
        return response

    for error_class in (ApiError, HTTPException, *AWAY, *_ERRORS):
        app.add_exception_handler(error_class, explain)
    return app


def _index_of_forms(names: Iterable[str]) -> Response:
    """Returns a JavaScript module whose default export has the form of each kind, under the kind's name."""
    entries = (f"{json.dumps(name)}: await import({json.dumps(f'./forms/{name}.js')})" for name in names)
    return Response(f"export default {{ {', '.join(entries)} }};", headers=PAGE_HEADERS, media_type="text/javascript")
