"""The gateway's routes as one ASGI application. It needs no cluster."""

import json
from collections.abc import Iterable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from conf.errors import CheckError, InputError
from conf.kinds import kinds
from registry.store import UnknownSubmissionError
from serve.control.fleet import Fleet, WrongStatusError
from serve.gateway.access import Keys
from serve.gateway.admin import Act, admin_routes
from serve.gateway.dispatch import Dispatcher
from serve.gateway.inference import inference_routes
from serve.gateway.kinds.base import request_types
from serve.gateway.wire import ApiError, Json

PAGE = Path(__file__).parent.parent / "page"
PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"}

_ERRORS: dict[type[Exception], tuple[int, str]] = {
    UnknownSubmissionError: (404, "submission_not_found"),
    WrongStatusError: (409, "wrong_status"),
    InputError: (400, "invalid_request"),
    CheckError: (409, "check_failed"),
}


def create_app(fleet: Fleet, dispatcher: Dispatcher, keys: Keys, act: Act) -> FastAPI:
    app = FastAPI(title="Seatrial", docs_url=None, redoc_url=None)  # those two pages load outside scripts
    app.include_router(inference_routes(dispatcher, fleet.registry, keys))
    app.include_router(admin_routes(fleet, dispatcher, keys, act))

    @app.get("/healthz")
    async def health() -> Response:
        return Json({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        keys.allow_inference(request)
        return Response(dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def serve_file(route: str, path: Path) -> None:
        app.add_route(route, lambda _: FileResponse(path, headers=PAGE_HEADERS), include_in_schema=False)

    serve_file("/", PAGE / "index.html")
    for asset in ("page.css", "page.js", "draw.js"):
        serve_file(f"/{asset}", PAGE / asset)
    forms = {kind: entry.form for kind, entry in kinds().items() if entry.form}
    for kind, path in forms.items():
        serve_file(f"/forms/{kind}.js", path)
    app.add_route("/forms.js", lambda _: _index_of_forms(forms), include_in_schema=False)

    openai_routes = {schema.route for _, schema in request_types() if schema.has_openai_errors}

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, "invalid_request", error.detail, dict(error.headers or {}))
        elif not isinstance(error, ApiError):
            error = ApiError(*next(reply for kind, reply in _ERRORS.items() if isinstance(error, kind)), str(error))
        return error.openai_response() if request.url.path in openai_routes else error.response()

    for error_class in (ApiError, HTTPException, *_ERRORS):
        app.add_exception_handler(error_class, explain)
    return app


def _index_of_forms(names: Iterable[str]) -> Response:
    """Returns a JavaScript module whose default export has the form of each kind, under the kind's name."""
    entries = (f"{json.dumps(name)}: await import({json.dumps(f'./forms/{name}.js')})" for name in names)
    return Response(f"export default {{ {', '.join(entries)} }};", headers=PAGE_HEADERS, media_type="text/javascript")
