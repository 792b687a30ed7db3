"""The Serve applications: one gateway, one supervisor, and those of the running submissions."""

import math
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.schema import ApplicationStatusOverview
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from conf.errors import CheckError, OutageError
from modeling.folder.gate_rows import GateRow
from registry.artifacts import STORAGE_AWAY, clear_cache
from registry.lease import check_leases
from registry.submission import Submission
from serve.ray_api import HEAD_NODE, begin_deletion, pickle_serve_defaults_once
from serve.replica.dedicated import Replica
from serve.replica.shared import SharedReplica
from serve.replica.vllm.replica import RelayReplica

GATEWAY, SUPERVISOR, PREFIX = "seatrial-gateway", "seatrial-supervisor", "seatrial-model-"
ON_HEAD = {HEAD_NODE: 0.001}  # where the default registry's file is
TARGET_REQUESTS = 4  # in flight at each replica; above it, or above half its queue, a range of replicas grows
MOST_REQUESTS = 4096  # at a replica. The gateway limits each queue, and a probe must never wait behind requests.
POLL_S = 0.5
STOP_S = 30  # how long the replicas of a drained application are waited for
RUNNING, BROKEN, DELETING = "RUNNING", "DEPLOY_FAILED", "DELETING"  # three of Serve's statuses of an application

GATEWAY_ATTEMPTS = 3
GATEWAY_TRUSTED_S = 5  # after an answer, it is taken to run without asking Serve's controller

_gateway_seen_at = -math.inf
pickle_serve_defaults_once()

_ENVIRONMENT = {
    # Our handlers never block, so Serve's extra threads would only add two hand-overs to each request.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Long enough to bridge the gap between two kernels. OpenMP's default starves neighbours on shared cores.
    "GOMP_SPINCOUNT": "10000",
}


def options(shutdown_s: float = 60, **actor_options: object) -> dict[str, object]:
    """Returns the options for a deployment on the path of a request."""
    return {
        "ray_actor_options": {"num_cpus": 0, "runtime_env": {"env_vars": _ENVIRONMENT}} | actor_options,
        "logging_config": {"enable_access_log": False},
        "graceful_shutdown_wait_loop_s": 0.5,
        "graceful_shutdown_timeout_s": shutdown_s,
    }


def statuses() -> dict[str, ApplicationStatusOverview]:
    return serve.status().applications if ray.is_initialized() else {}


def running() -> dict[str, str]:
    """Returns the status of each application, by its `Submission.application`."""
    return {n.removeprefix(PREFIX): app.status.value for n, app in statuses().items() if n.startswith(PREFIX)}


def replica_counts() -> dict[str, int]:
    """Returns the replicas of each application in any state, by its `Submission.application`."""
    return {
        name.removeprefix(PREFIX): sum(
            sum(deployment.replica_states.values()) for deployment in app.deployments.values()
        )
        for name, app in statuses().items()
        if name.startswith(PREFIX)
    }


def launch(name: str, application: serve.Application, route: str | None = None) -> None:
    target = serve.RunTarget(application, name=name, route_prefix=route)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def wait_for(name: str, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while (app := statuses().get(name)) and app.status.value not in ("RUNNING", "DEPLOY_FAILED", "DELETING"):
        if time.monotonic() > deadline:
            raise CheckError(f"Its replicas did not start within serve.start_timeout_s={timeout_s:g}. {_cause(app)}")
        time.sleep(POLL_S)
    if not app or app.status.value != "RUNNING":
        cause = _cause(app) if app else "It was removed meanwhile."
        raise (OutageError if STORAGE_AWAY in cause else CheckError)(f"Its replicas did not start. {cause}")


def _cause(app: ApplicationStatusOverview) -> str:
    """Returns the last line of what Serve says, which for a traceback is the error itself."""
    messages = [deployment.message for deployment in app.deployments.values() if deployment.message]
    line = "".join((messages or [app.message])[0].strip().splitlines()[-1:])
    return re.sub(r"^(conf|seatrial)\.errors\.\w+: ", "", line)  # our own errors are whole sentences


def start(submission: Submission, artifacts_url: str, gpus: float) -> None:
    """Returns at once. In an application of its own, a broken submission cannot hurt another."""
    check_leases()
    settings = submission.settings
    fewest, most = settings.serve.replica_range
    scaling: dict[str, object] = {"num_replicas": fewest}
    if most > fewest:
        target = min(TARGET_REQUESTS, settings.serve.queue / 2)
        bounds = {"min_replicas": fewest, "max_replicas": most, "target_ongoing_requests": target}
        scaling = {"autoscaling_config": bounds | {"upscale_delay_s": 10, "downscale_delay_s": 120}}
    replica: type = Replica
    arguments: tuple[object, ...] = submission, artifacts_url
    if submission.shares_base:
        replica, arguments = SharedReplica, (submission.kind, settings.engine, artifacts_url, submission.application)
    elif settings.engine.name == "vllm":
        replica, arguments = RelayReplica, (*arguments, gpus)
    deployment = serve.deployment(
        replica,
        max_ongoing_requests=MOST_REQUESTS,
        max_constructor_retry_count=2,
        health_check_period_s=2,
        health_check_timeout_s=10,  # after three, a frozen replica is replaced
        **scaling,
        # An application is drained before it is deleted. Only Serve's own scaling down must wait for replies.
        **options(300 if most > fewest else 5, num_cpus=settings.engine.threads or 0, num_gpus=gpus),
    )
    launch(PREFIX + submission.application, deployment.bind(*arguments))


def ask_replicas(submission: Submission, method: str, timeout_s: float | None = None) -> list[Any]:
    """Calls the method on each of the submission's replicas, and returns their answers."""
    handle = serve.get_app_handle(PREFIX + submission.application)
    try:
        return handle.broadcast(method, submission).results(
            timeout_s=timeout_s or submission.settings.serve.start_timeout_s
        )
    except (RayActorError, DeploymentUnavailableError):
        return []  # the replica that replaces it starts afresh
    except (RayTaskError, TimeoutError) as error:
        raise _failed_at(method, error) from None


def score(submission: Submission, rows: Sequence[GateRow]) -> list[float | None]:
    """Returns the scores that one of the submission's replicas gets on labelled rows."""
    try:
        scoring = serve.get_app_handle(PREFIX + submission.application).score.remote(rows, submission)
        return scoring.result(timeout_s=submission.settings.serve.start_timeout_s)
    except (RayActorError, RayServeException, RayTaskError, TimeoutError) as error:
        raise _failed_at("score", error) from None


def _failed_at(method: str, error: Exception) -> CheckError:
    cause = str(
        getattr(error, "cause", None) or ("They timed out." if isinstance(error, TimeoutError) else "One ended.")
    )
    return (OutageError if STORAGE_AWAY in cause else CheckError)(f"Its replicas failed at '{method}'. {cause}")


def stop(key: str, wait_s: float = 0) -> None:
    """Deletes the application, and waits for at most `wait_s` until its replicas have ended."""
    check_leases()
    if running().get(key) not in (None, DELETING):
        begin_deletion(PREFIX + key)
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline and key in running():
        time.sleep(POLL_S)


def is_supervised() -> bool:
    return SUPERVISOR in statuses()


def ask_gateway(method: str, *arguments: object) -> Any:
    """Calls a method of one of the gateway's replicas and returns its answer, or None if no gateway runs."""
    global _gateway_seen_at
    for attempts_left in range(GATEWAY_ATTEMPTS - 1, -1, -1):
        is_trusted = time.monotonic() - _gateway_seen_at < GATEWAY_TRUSTED_S and ray.is_initialized()
        if not (is_trusted or has_gateway()):
            return None
        try:
            answer = getattr(serve.get_app_handle(GATEWAY), method).remote(*arguments).result(timeout_s=60)
        except RayActorError:  # another of its replicas may live
            _gateway_seen_at = -math.inf
            if not attempts_left:
                raise
        else:
            _gateway_seen_at = time.monotonic()
            return answer


def has_gateway() -> bool:
    """Returns whether any of its replicas runs."""
    app = statuses().get(GATEWAY)
    return app is not None and any(deployment.replica_states.get(RUNNING) for deployment in app.deployments.values())


def clear_caches(ids: Collection[str]) -> None:
    """Removes the cached artifacts on this machine, and on every node of the cluster."""
    clear_cache(ids)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    task = ray.remote(num_cpus=0)(clear_cache)
    ray.get([task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n, soft=True)).remote(ids) for n in nodes])


def start_failures() -> dict[str, str]:
    """Returns why replicas do not start, by `Submission.application`.

    Serve gives up on an application that never ran. One that did is only UNHEALTHY, and is tried for ever.
    """

    def fails(app: ApplicationStatusOverview) -> bool:
        complains = any("failed to start" in deployment.message for deployment in app.deployments.values())
        return app.status.value == BROKEN or (app.status.value == "UNHEALTHY" and complains)

    return {n.removeprefix(PREFIX): _cause(app) for n, app in statuses().items() if n.startswith(PREFIX) and fails(app)}
