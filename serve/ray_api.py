"""The parts of Ray that it does not promise to keep. `tests/test_private_apis.py` checks each of them.

Ray reads its environment when it is imported, so this module imports it only inside its functions.
"""

import asyncio
import functools
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastapi import FastAPI
    from ray.serve.handle import DeploymentHandle

HEAD_NODE = "node:__internal_head__"  # a resource that only the head node has
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # how a job's runtime environment is handed on to its workers


@dataclass(frozen=True)
class LocalHead:
    address: str
    jobs_url: str | None


def start_local_head(
    scratch: str, cpus: int, object_store_bytes: int, with_job_api: bool, jobs_port: int | None = None
) -> LocalHead:
    import ray
    from ray._private import parameter

    # `ray.init` has no option for this port. On its fixed default, a second cluster could take no jobs.
    parameter.RayParams = functools.partial(parameter.RayParams, dashboard_agent_listen_port=0)
    context = ray.init(
        address="local",
        num_cpus=cpus,
        object_store_memory=object_store_bytes,
        include_dashboard=with_job_api,
        dashboard_port=jobs_port,
        log_to_driver=False,
        _temp_dir=scratch,
    )
    return LocalHead(context.address_info["gcs_address"], context.dashboard_url and f"http://{context.dashboard_url}")


def most_gpus() -> float:
    """Returns how many GPUs an autoscaler may give the cluster, or 0 without one. Ray Train asks the same function."""
    from ray._private.state import state

    return (state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)


@functools.cache
def pickle_serve_defaults_once() -> None:
    """Makes Serve's configs safe to build from several threads, and far quicker.

    Each config pickles its router class by value, which changes cloudpickle's global state and takes tens of
    milliseconds. `serve.status` builds one for each deployment.
    """
    from ray.serve.config import AutoscalingPolicy, RequestRouterConfig

    lock, pickled = threading.Lock(), dict[object, tuple[bytes, str]]()
    pickle_router, pickle_policy = RequestRouterConfig._serialize_request_router_cls, AutoscalingPolicy.serialize_policy

    def pickle_router_once(config: RequestRouterConfig) -> None:
        with lock:
            if (router := config.request_router_class) not in pickled:
                pickle_router(config)
                pickled[router] = config.get_serialized_request_router_cls(), config.request_router_class
        content, config.request_router_class = pickled[router]
        config.set_serialized_request_router_cls(content)

    def pickle_policy_alone(policy: AutoscalingPolicy) -> None:
        with lock:
            pickle_policy(policy)

    RequestRouterConfig._serialize_request_router_cls = pickle_router_once
    AutoscalingPolicy.serialize_policy = pickle_policy_alone


async def call_each_replica(handle: "DeploymentHandle", method: str, timeout_s: float, *arguments: object) -> list[Any]:
    """Returns the answers that came in time. Serve's own `results_async` gives none if one replica is late."""
    calls = []
    try:
        async with asyncio.timeout(timeout_s):
            results = await handle.broadcast(method, *arguments)._fetch_replica_results_async()
            await asyncio.wait(calls := [asyncio.ensure_future(result.get_async()) for result in results])
    except TimeoutError:
        pass
    answers = [call.result() for call in calls if call.done() and not call.cancelled() and not call.exception()]
    for call in calls:
        call.cancel()
    return answers


def begin_deletion(application: str) -> None:
    """Returns at once. Otherwise Serve waits for the replicas to end, and raises after a fixed minute."""
    from ray import serve

    serve.delete(application, _blocking=False)


class LateIngress(ABC):
    """Lets a Serve ingress build its ASGI application inside the replica, after `__init__`."""

    @abstractmethod
    def build_app(self) -> "FastAPI": ...

    def __serve_build_asgi_app__(self) -> "FastAPI":
        return self.build_app()
