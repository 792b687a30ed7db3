"""What the workers of one run do together. With a single worker, each of these is a plain call."""

import hashlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from conf.errors import CheckError

T = TypeVar("T")


class PausedError(CheckError):
    """It is raised on every worker at once, between two updates. The loop leaves a checkpoint and stops."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def workers() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Returns each worker's `value`, by rank."""
    values = [value] * workers()
    if workers() > 1:
        dist.all_gather_object(values, value)
    return values


def pooled(work: Callable[[], list[T]]) -> list[T]:
    """Returns all workers' results, in the order of their ranks. If one has to pause, all do."""
    try:
        mine: list[T] | PausedError = work()
    except PausedError as error:
        mine = error
    results = []
    for part in gather(mine):
        if isinstance(part, PausedError):
            raise part
        results += part
    return results


def add_up(tensor: Tensor) -> None:
    """Gives the tensor the sum of all workers' values."""
    if workers() > 1:
        dist.all_reduce(tensor)


def take_from_first(tensor: Tensor) -> None:
    if workers() > 1:
        dist.broadcast(tensor.detach(), 0)


def whole(tensor: Tensor) -> Tensor:
    """Returns the whole of a sharded tensor. Every worker must call this, in the same order."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def local(tensor: Tensor) -> Tensor:
    """Returns this worker's part of a tensor. Writing to it changes the tensor."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@torch.no_grad()
def exchange(first: Tensor, second: Tensor) -> None:
    """Gives each tensor the other's values, in place."""
    held = local(first).clone()
    local(first).copy_(local(second))
    local(second).copy_(held)


def shard_like(value: Tensor, like: Tensor) -> Tensor:
    value = value.to(like.device)
    return distribute_tensor(value, like.device_mesh, like.placements) if isinstance(like, DTensor) else value


def digest(tensors: Iterable[Tensor]) -> str:
    """Returns one hash of what all workers hold of `tensors`."""
    mine = hashlib.sha256()
    for tensor in tensors:
        mine.update(local(tensor).cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashlib.sha256("".join(gather(mine.hexdigest())).encode()).hexdigest()
