"""One recipe over several workers, by DDP or FSDP2. The loop sees the same few calls either way."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import nn
from torch.utils.checkpoint import checkpoint

from conf.errors import InputError
from conf.schema import TrainSettings
from modeling.backends.base import Backend
from train.data.order import share_out
from train.data.staging import Row, Rows
from train.distributed import rank, workers
from train.recipes.base import Recipe
from train.sharding import Shards

EVALUATION_ROWS = 4  # times the rows of a training pass: without gradients they take far less memory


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
        if settings.rematerialize:
            for layer in layers:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        self._module: nn.Module = recipe
        if settings.strategy == "fsdp":
            recipe.shards = Shards(recipe, layers, recipe.frozen_layers(), backend.device)
        elif workers() > 1:
            # Otherwise DDP reorders its buckets after its first step, and a resumed run adds in another order.
            self._module = nn.parallel.DistributedDataParallel(
                recipe, broadcast_buffers=False, init_sync=False, find_unused_parameters=True
            )
        recipe.begin()

    def _counted(self, forward: Callable[..., object]) -> Callable[..., object]:
        def counted(*args: object, **kwargs: object) -> object:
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
                if not terms["loss"].requires_grad:
                    raise InputError("No gradient reaches the adapter in this family of models: name another base.")
                calls, weight = self._block_calls, min(1, len(piece)) / count
                (terms["loss"] * weight * workers()).backward()  # the workers' gradients are averaged
            self.rematerialized = self._block_calls > calls
            for name, term in terms.items():
                totals[name] += term.item() * weight
        return dict(totals), sum(map(len, pieces))

    def predict(self, rows: Rows[Row]) -> list[object]:
        def mine() -> list[object]:
            found = []
            for piece in share_out(len(rows), workers(), rank(), EVALUATION_ROWS * self._most_rows):
                predictions = self.recipe.predict(rows.read(piece if len(piece) else [0]))
                if len(piece):  # a worker without rows only takes part
                    found += predictions
            return found

        return self.recipe.shards.pooled(mine)
