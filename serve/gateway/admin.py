"""The routes that an operator calls. They block, so each runs on a thread."""

import asyncio
import operator
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from conf.errors import CheckError, InputError
from conf.load import flatten, restore
from conf.migrations import current_key
from conf.schema import Settings
from load_tests.report import Sample
from modeling.folder.confinement import check_path
from modeling.folder.source import HUB_NAME
from registry import runs
from registry.preferences import Preferences
from registry.store import SUBMISSION_SECTIONS
from registry.submission import Status, Submission
from serve.control.actions import ACTIONS
from serve.control.fleet import Fleet
from serve.control.pipeline import allowed_folders
from serve.gateway.access import Keys
from serve.gateway.dispatch import Dispatcher
from serve.gateway.wire import ApiError, Json, documented, read
from serve.policy import ratings

MAX_PENDING = 32
PRINTABLE = r"^[^\x00-\x1f]*$"
_SERVICE_KEYS = (
    "serve.host",
    "serve.port",
    "serve.jobs_port",
    "serve.gateways",
    "serve.default_model",
    "serve.allowed_folders",
)

Act = Callable[..., Awaitable[Submission]]
ActionName = Literal["stress", "deactivate", "redeploy", "teardown", "promote", "pause", "resume"]


class Changes(BaseModel):
    model_config = ConfigDict(extra="forbid")
    settings: dict[str, str | float | int | bool | list[str] | None] = Field({}, examples=[{"slo.p95_ms": 500}])

    def applied_to(self, settings: Settings, **more: object) -> Settings:
        for key in map(current_key, self.settings):
            if key in _SERVICE_KEYS or key.split(".")[0] not in (*SUBMISSION_SECTIONS, "sweep"):
                raise InputError(f"'{key}' is not one of a submission's settings ({', '.join(SUBMISSION_SECTIONS)}).")
        return restore({**flatten(settings), **self.settings, **more})


class NewSubmission(Changes):
    model: str = Field(min_length=1, max_length=1024, pattern=PRINTABLE, description="A folder or a hub name.")
    name: str
    precision: Literal["bf16", "fp4"] = "bf16"
    kind: str | None = Field(None, pattern="^[a-z]{1,32}$")


class RawSample(BaseModel):
    latency_ms: float = Field(ge=0, le=1e9)
    error: str | None = Field(None, max_length=500, pattern=PRINTABLE)
    ttft_ms: float | None = Field(None, ge=0, le=1e9)
    itl_ms: float | None = Field(None, ge=0, le=1e9)


class HandedIn(BaseModel):
    samples: list[RawSample] = Field(min_length=1)


def admin_routes(fleet: Fleet, dispatcher: Dispatcher, keys: Keys, act: Act) -> APIRouter:
    """Returns the operator's routes.

    `act(action, *arguments)` awaits `action(fleet, *arguments)`, in a process where it may block.
    """

    async def authorise(request: Request) -> None:
        keys.allow_admin(request)

    router, registry = APIRouter(prefix="/v1", dependencies=[Depends(authorise)]), fleet.registry

    def shown(submission: Submission, checking: Collection[str] = ()) -> dict[str, object]:
        live = {"share": dispatcher.routes.share(submission), "is_checking": submission.id in checking}
        return submission.to_json() | live

    @router.get("/submissions")
    def submissions(status: Status | None = None, limit: Annotated[int, Query(ge=1, le=10_000)] = 200) -> Response:
        """The newest first."""
        found = registry.find([status] if status else tuple(Status), newest=limit)
        checking = fleet.checks.running()
        return Json({"submissions": [shown(one, checking) for one in reversed(found)], "counts": registry.counts()})

    def confine_files(changes: Changes, settings: Settings) -> None:
        """Holds the files that a request names to the allowed folders."""
        for key in changes.settings.keys() & {"quality.data", "stress.inputs", "quant.distilled"}:
            if name := operator.attrgetter(key)(settings):
                check_path(name, allowed_folders(fleet))

    def create(new: NewSubmission) -> Submission:
        settings = new.applied_to(fleet.service.settings, name=new.name, kind=new.kind)
        for model in (new.model, settings.chat.reward):
            if model and not HUB_NAME.fullmatch(model):
                check_path(model, allowed_folders(fleet))
        confine_files(new, settings)
        if settings.quant.method == "distil" and new.precision == "fp4" and not settings.quant.distilled:
            raise InputError("quant.method=distil needs training: use a command, or name a run with quant.distilled.")
        if len(registry.find([Status.PENDING])) >= MAX_PENDING:
            raise ApiError(429, "rate_limit_error", f"{MAX_PENDING} submissions are waiting.", {"Retry-After": "60"})
        return fleet.create(new.model, new.precision, settings, confined=True)

    @router.post("/submissions", status_code=202, openapi_extra=documented(NewSubmission))
    async def submit(request: Request) -> Response:
        """Returns at once. The submission's `events` show its pipeline as it goes."""
        submission = await asyncio.to_thread(create, await read(request, NewSubmission))
        return Json(shown(submission), 202, {"Location": f"/v1/submissions/{submission.id}"})

    @router.get("/submissions/{id}")
    def submission(id: str) -> Response:
        """With its history, and a request that it can answer."""
        found = registry.get(id)
        example = problem = None
        if found.artifact_hash and found.status in (Status.DEPLOYED, Status.INACTIVE):
            try:
                example = fleet.example(id)
            except CheckError as error:
                problem = str(error)
        more = {"events": registry.events(id), "example": example, "artifact_error": problem}
        return Json(shown(found, fleet.checks.running()) | more)

    @router.post("/submissions/{id}/checks", openapi_extra=documented(HandedIn))
    async def hand_in(id: str, request: Request) -> Response:
        """The raw samples of a load test that was run elsewhere. They count as one check."""
        samples, now = (await read(request, HandedIn)).samples, time.time()
        return Json(shown(await act(Fleet.hand_in, id, [Sample(id, now, **dict(sample)) for sample in samples])))

    @router.post("/submissions/{id}/{action}", openapi_extra=documented(Changes))
    async def change(id: str, action: ActionName, request: Request) -> Response:
        """Does what the command of that name does, and answers when it is done."""
        changes, current = await read(request, Changes), await asyncio.to_thread(registry.get, id)
        if action not in ("stress", "redeploy"):
            return Json(shown(await act(ACTIONS[action], id)))
        confine_files(changes, settings := changes.applied_to(current.settings))
        return Json(shown(await act(ACTIONS[action], id, settings)))

    @router.post("/models/{name}/rollback")
    async def rollback(name: str) -> Response:
        """Returns the name to its earlier model. Answers with the submission that serves in the new one's place."""
        return Json(shown(await act(ACTIONS["rollback"], name)))

    @router.get("/preferences")
    def preferences(name: Annotated[str, Query(pattern=PRINTABLE)]) -> Response:
        """The preference votes on a name's kept replies, as JSON Lines for the `dpo` and `reward` recipes."""
        return StreamingResponse(Preferences(registry.engine).lines(name), media_type="application/jsonl")

    @router.get("/leaderboard")
    def leaderboard() -> Response:
        """For each name, Bradley-Terry ratings on the Elo scale with 95% intervals."""
        statuses = registry.statuses_of_voted()
        rows = {name: ratings.fit(tally).rows() for name, tally in registry.tallies().items()}
        return Json(
            {"names": {name: [asdict(x) | {"status": statuses.get(x.id)} for x in rows[name]] for name in rows}}
        )

    @router.get("/runs")
    def list_runs(limit: Annotated[int, Query(ge=1, le=10_000)] = 200) -> Response:
        """The training runs that the service's home knows, the newest first."""
        folders = runs.folders(fleet.stores.home)
        return Json({"runs": list(runs.summaries(folders[:limit])), "total": len(folders)})

    @router.get("/runs/{name}")
    def one_run(name: str) -> Response:
        """With its `curves`: for the loss and each validation figure, pairs of a step and a value."""
        if not (found := [folder for folder in runs.folders(fleet.stores.home) if folder.name == name]):
            raise ApiError(404, "run_not_found", f"There is no run {name[:80]!r}.")
        return Json(asdict(runs.summary(found[0])) | {"curves": runs.curves(found[0])})

    return router
