"""Finds room on the cluster's GPUs, or says within seconds who holds them."""

import logging
import operator
from collections.abc import Callable
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from conf.migrations import current_key
from modeling.backends.placement import GIB, Footprint, Need, NoRoomError
from registry.store import Registry
from registry.submission import Status, Submission
from serve import ray_api
from serve.control import applications

log = logging.getLogger("seatrial")

SETTLE_S = 5  # a process that has just ended may hold its share for a moment longer
# Ray would hide the GPUs from a task that asks for none, and a full GPU has none to give.
_SEE_ALL_GPUS = {f"RAY_EXPERIMENTAL_NOSET_{name}_VISIBLE_DEVICES": "1" for name in ("CUDA", "HIP", "ROCR")}


class GpuPlacer:
    """Hands out shares of GPUs. Ray's shares limit no memory, so each is sized by what its process needs."""

    def __init__(self, registry: Callable[[], Registry], growth_timeout_s: float) -> None:
        self._registry, self._growth_timeout_s = registry, growth_timeout_s

    def device_bytes(self) -> int | None:
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
        return min(map(self._device_bytes_at, nodes), default=None)

    def share(self, need: Need) -> float:
        """Returns each process's share of a GPU, whether or not there is room now."""
        device_bytes = self.device_bytes()
        return min(max(1, need.share or 1), need.share_of(device_bytes)) if device_bytes else 0

    def reserve(self, need: Need) -> float:
        if not (device_bytes := self.device_bytes()) or not (share := need.share_of(device_bytes)):
            return 0
        if share > 1 and need.share is None:
            anyway = f", or set {need.setting}=1 to try it anyway" if need.setting else ""
            raise NoRoomError(
                f"There is no room on a GPU for {need.what}: it needs about {need.size_bytes / GIB:.1f} GiB, and a GPU "
                f"has {device_bytes / GIB:.1f} GiB. Use a smaller or an FP4 model{anyway}."
            )
        group = placement_group([{"GPU": share}] * need.count)  # while it is pending, an autoscaler sees the demand
        try:
            if group.wait(SETTLE_S):
                return share
            waited = ""
            if can_grow():
                limit = f"serve.start_timeout_s={self._growth_timeout_s:g}"
                log.warning(f"Waiting for the cluster to add a GPU for {need.what}, for at most {limit} seconds.")
                if group.wait(self._growth_timeout_s):
                    return share
                waited = f" The cluster added none within {limit}."
            raise NoRoomError(refusal(need, share, self._holders(), ray.cluster_resources().get("GPU", 0)) + waited)
        finally:
            remove_placement_group(group)

    def replicas_of(self, submission: Submission, footprint: Footprint | None = None) -> Need:
        """Returns what the replicas need. Before the submission is converted, give the expected `footprint`."""
        figures = submission.figures
        stored: Any = figures.get("footprint", {"weight_bytes": figures.get("size_bytes", 0)})
        footprint = footprint or Footprint(**stored)
        cache_mb = operator.attrgetter(current_key(footprint.cache_setting))(submission.settings)
        return footprint.replicas(submission.id, submission.settings, cache_mb, self.device_bytes() or 0)

    def _holders(self) -> dict[str, float]:
        """Returns the GPUs that each submission holds, and under "" those that other work holds."""
        running, held = applications.replica_counts(), {}
        for submission in self._registry().find([Status.DEPLOYED, Status.PENDING, Status.INACTIVE]):
            if replicas := running.pop(submission.application, 0):
                held[submission.id] = replicas * self.share(self.replicas_of(submission))
        taken = ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0)
        return held | {"": taken - sum(held.values())}

    def _device_bytes_at(self, node: str) -> int:
        """Returns the memory of the node's GPU. Asking takes seconds, so the answer is kept while the node lives."""
        registry, key = self._registry(), f"gpu/{node}"
        if (known := registry.entry(key)) is None:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            task = ray.remote(max_calls=1, num_cpus=0, runtime_env={"env_vars": _SEE_ALL_GPUS})(_device_bytes)
            registry.set_entry(key, known := ray.get(task.options(scheduling_strategy=there).remote()))
        return known


def can_grow() -> bool:
    """Returns whether an autoscaler may add GPUs."""
    return ray_api.most_gpus() > ray.cluster_resources().get("GPU", 0)


def refusal(need: Need, share: float, holders: dict[str, float], gpus: float) -> str:
    named = [f"{name or 'training or other jobs'} ({held:.2f})" for name, held in holders.items() if held >= 0.005]
    largest = max((name for name in holders if name and holders[name]), key=holders.__getitem__, default=None)
    remedies = [f"free one with `seatrial deactivate {largest}`"] if largest else []
    if holders.get("", 0) >= 0.005:
        remedies.append("wait for the other work to end")
    if need.setting:
        remedies.append(f"ask for less with {need.setting} or fewer processes")
    each = f" for each of {need.count} processes" if need.count > 1 else ""
    held = f", held by {', '.join(named)}" if named else ""
    return (
        f"There is no room on a GPU for {need.what}: it needs {share:.2f} of one{each}, and the cluster has "
        f"{gpus:g}{held}. You can {', or '.join([*remedies, 'add a GPU'])}."
    )


def _device_bytes() -> int:
    from modeling.backends.select import default_backend  # only this process needs torch

    return default_backend().device_bytes()
