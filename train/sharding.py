"""A recipe's weights, whole on each worker or sharded over them by FSDP2."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, init_device_mesh

from train import distributed

T = TypeVar("T")


class Whole:
    """Stands for weights that are not sharded, and so need nothing."""

    is_sharded = False

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Lets every worker make the same passes without gradients."""
        return contextlib.nullcontext()

    def pooled(self, work: Callable[[], list[T]]) -> list[T]:
        """Is `distributed.pooled` for work without gradients, of which each worker may have another amount."""
        return distributed.pooled(work)

    def refresh(self) -> None:
        """Makes a pass that has begun see the values that the parameters were given since."""

    def unshard(self, names: Collection[str]) -> None:
        """Makes these parameters whole on the first worker, for saving. Nothing can be computed after this."""


class Shards(Whole):
    """Gathers each layer while it computes. All else, such as embeddings and heads, stays gathered for a whole pass."""

    is_sharded = True

    def __init__(
        self, recipe: nn.Module, layers: Sequence[nn.Module], frozen: Sequence[nn.Module], device: torch.device
    ) -> None:
        mesh = init_device_mesh(device.type, (distributed.workers(),))
        for module in (*frozen, *layers, recipe):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        self._recipe, self._root, self._first = recipe, cast(FSDPModule, recipe), layers[0]
        self._layers = cast(list[FSDPModule], list(layers))
        # By itself FSDP would fetch ahead in the order of all earlier passes, which differs from worker to worker.
        for layer, before in zip(self._layers, [self._layers[0], *self._layers], strict=False):
            layer.set_modules_to_backward_prefetch([before])
        register_fsdp_forward_method(recipe, "extra_repr")
        with torch.no_grad():
            recipe.extra_repr()  # FSDP takes the module that it enters first for its root
            for layer in cast(
                list[FSDPModule], [*frozen, *layers]
            ):  # or generating would make inference tensors of its buffers
                layer.unshard()
                layer.reshard()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        self._root.unshard()
        try:
            with torch.no_grad():
                yield
        finally:
            self._root.reshard()

    def pooled(self, work: Callable[[], list[T]]) -> list[T]:
        """A worker that is done goes on lending its shards, for as long as another announces a further pass."""

        def announce(*_: object) -> None:
            distributed.gather(True)

        def lend() -> None:
            while any(distributed.gather(False)):
                for layer in self._layers:
                    layer.unshard()
                    layer.reshard()

        def mine() -> list[T]:
            try:
                with self._first.register_forward_pre_hook(announce, prepend=True):
                    found = work()
            except distributed.PausedError:
                lend()
                raise
            lend()
            return found

        with self.gathered():
            return distributed.pooled(mine)

    def refresh(self) -> None:
        self._root.reshard()
        self._root.unshard()

    def unshard(self, names: Collection[str]) -> None:
        parameters = dict(self._recipe.named_parameters())
        chosen = (parameters[name] for name in parameters if name in names and isinstance(parameters[name], DTensor))
        wholes = {}
        for parameter in chosen:
            whole = distributed.whole(parameter)
            if distributed.rank() == 0:
                wholes[parameter] = nn.Parameter(whole.cpu())
        for module in self._recipe.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, wholes.get(parameter, parameter))
