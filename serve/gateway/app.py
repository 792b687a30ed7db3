"""The gateway's routes as one ASGI application. It needs no cluster."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from conf.errors import CheckError, InputError
from registry.store import UnknownSubmissionError
from serve.fleet import Fleet, WrongStatusError
from serve.gateway.access import Keys
from serve.gateway.admin import admin_routes
from serve.gateway.dispatch import Dispatcher
from serve.gateway.inference import inference_routes
from serve.gateway.wire import ApiError, Json

PAGE = Path(__file__).parent.parent / "page"
PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"}

OPENAI_ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/images/generations"
_ERRORS: dict[type[Exception], tuple[int, str]] = {
    UnknownSubmissionError: (404, "submission_not_found"),
    WrongStatusError: (409, "wrong_status"),
    InputError: (400, "invalid_request"),
    CheckError: (409, "check_failed"),
}


def create_app(fleet: Fleet, dispatcher: Dispatcher, keys: Keys, act: Any) -> FastAPI:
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

    def serve_file(route: str, name: str) -> None:
        app.add_route(route, lambda _: FileResponse(PAGE / name, headers=PAGE_HEADERS), include_in_schema=False)

    serve_file("/", "index.html")
    for asset in ("page.css", "page.js", "draw.js"):
        serve_file(f"/{asset}", asset)

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, "invalid_request", error.detail, dict(error.headers or {}))
        elif not isinstance(error, ApiError):
            error = ApiError(*next(reply for kind, reply in _ERRORS.items() if isinstance(error, kind)), str(error))
        return error.openai_response() if request.url.path in OPENAI_ROUTES else error.response()

    for kind in (ApiError, HTTPException, *_ERRORS):
        app.add_exception_handler(kind, explain)
    return app
