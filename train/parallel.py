"""One recipe over several workers, by DDP or FSDP2. The loop sees the same few calls either way."""

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh
from torch.utils.checkpoint import checkpoint

from conf.schema import TrainSettings
from modeling.backends.base import Backend
from train.data.order import share_out
from train.data.staging import Row, Rows
from train.recipe import PausedError, Recipe

EVALUATION_ROWS = 4  # times the rows of a training pass: without gradients they take far less memory


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def workers() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: Any) -> list[Any]:
    """Each worker's `value`, by rank."""
    values = [value] * workers()
    if workers() > 1:
        dist.all_gather_object(values, value)
    return values


def pooled(work: Callable[[], list[Any]]) -> list[Any]:
    """All workers' results, in the order of their ranks. If one has to pause, all do."""
    try:
        mine: Any = work()
    except PausedError as error:
        mine = error
    parts = gather(mine)
    if errors := [part for part in parts if isinstance(part, PausedError)]:
        raise errors[0]
    return [item for part in parts for item in part]


def whole(tensor: Tensor) -> Tensor:
    """Every worker must call this, in the same order."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def shard_like(value: Tensor, like: Tensor) -> Tensor:
    value = value.to(like.device)
    return distribute_tensor(value, like.device_mesh, like.placements) if isinstance(like, DTensor) else value


def digest(tensors: Iterable[Tensor]) -> str:
    """One hash of what all workers hold of `tensors`."""
    local = hashlib.sha256()
    for tensor in tensors:
        part = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        local.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashlib.sha256("".join(gather(local.hexdigest())).encode()).hexdigest()


class Parallel:
    def __init__(self, recipe: Recipe, settings: TrainSettings, backend: Backend) -> None:
        self.recipe = recipe
        self._most_rows = settings.micro_batch_size or -(-settings.batch_size // workers())
        precision = backend.training_precision if settings.precision == "auto" else settings.precision
        self._autocast = functools.partial(backend.autocast, precision == "bf16")
        self.passes = len(share_out(settings.batch_size, workers(), 0, self._most_rows))  # in a step
        self._block_calls = 0
        self.rematerialized = False  # as observed in the last step, whatever the settings say

        layers = recipe.layers()
        layers[-1].forward = self._counted(layers[-1].forward)
        for layer in layers if settings.rematerialize else ():
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        self._module: nn.Module = recipe
        if settings.strategy == "fsdp":
            mesh = init_device_mesh(backend.device.type, (workers(),))
            for module in (*layers, recipe.model):
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
            register_fsdp_forward_method(recipe.model, "outputs")
        elif workers() > 1:
            # Otherwise DDP reorders its buckets after its first step, and a resumed run adds in another order.
            self._module = nn.parallel.DistributedDataParallel(
                recipe, broadcast_buffers=False, init_sync=False, find_unused_parameters=True
            )

    def _counted(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._block_calls += 1
            return forward(*args, **kwargs)

        return counted

    def backward(self, batch: Sequence[Row]) -> tuple[dict[str, float], int]:
        """Leaves the gradient of the batch's mean loss. Returns this worker's part of each term, and its rows."""
        pieces = share_out(len(batch), workers(), rank(), self._most_rows)
        count, totals = self.recipe.count(batch), defaultdict[str, float](float)
        for piece in pieces:
            no_sync = getattr(self._module, "no_sync", None) if piece is not pieces[-1] else None
            with (no_sync or contextlib.nullcontext)():
                with self._autocast():  # a worker without rows still takes part, with a weight of zero
                    terms = self._module([batch[i] for i in piece] or batch[:1])
                calls, weight = self._block_calls, min(1, len(piece)) / count
                (terms["loss"] * weight * workers()).backward()  # the workers' gradients are averaged
            self.rematerialized = self._block_calls > calls
            for name, term in terms.items():
                totals[name] += term.item() * weight
        return dict(totals), sum(map(len, pieces))

    def predict(self, rows: Rows) -> list[Any]:
        def mine() -> list[Any]:
            found = []
            for piece in share_out(len(rows), workers(), rank(), EVALUATION_ROWS * self._most_rows):
                predictions = self.recipe.predict(rows.read(piece if len(piece) else [0]))
                found += predictions if len(piece) else []
            return found

        return pooled(mine)

    def unshard_trainable(self) -> None:
        """Makes the trained parameters whole, for saving. A sharded model cannot compute after this."""
        for module in self.recipe.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.requires_grad and isinstance(parameter, DTensor):
                    setattr(module, name, nn.Parameter(whole(parameter)))
