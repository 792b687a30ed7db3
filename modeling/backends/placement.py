"""How much of a GPU a piece of work needs. It is arithmetic alone, so a process without torch can plan with it."""

import math
from dataclasses import dataclass
from typing import Protocol

from conf.errors import CheckError
from conf.schema import Settings

GIB = 1 << 30
PROCESS_BYTES = GIB  # the driver's context, the libraries' workspaces and compiled kernels
GPU_BATCH_TOKENS = 8192  # enough to fill a large GPU, in serving and in training
CACHE_TOKENS, CACHE_SHARE = 1 << 16, 1 / 8  # an unsized cache holds at most so many, in at most so much of a GPU
FP4_SHARE = 9 / 32  # of the BF16 weights' size
TRAINING_SHARE = 0.4  # of what the weights leave of a GPU: a step's activations take no more, so replicas fit beside


class NoRoomError(CheckError):
    """The work itself is sound, but no GPU has room for it."""


@dataclass(frozen=True)
class Need:
    what: str  # completes "There is no room on a GPU for ..."
    size_bytes: int  # of each process
    count: int = 1  # of processes
    share: float | None = None  # of a GPU for each, where the user has set it
    setting: str | None = None  # the key that sets it
    separate_gpus: bool = False  # no two of the processes may be on one GPU

    def share_of(self, device_bytes: int) -> float:
        """Returns the fraction to ask Ray for. Above 1, the work does not fit."""
        share = math.ceil(100 * self.size_bytes / device_bytes) / 100 if self.share is None else self.share
        return max(share, 0.51) if self.separate_gpus and self.count > 1 else share


class Placer(Protocol):
    def device_bytes(self) -> int | None:
        """Returns the memory of the cluster's smallest GPU, or None if it has no GPU."""

    def reserve(self, need: Need) -> float:
        """Returns each process's share of a GPU once all of them fit, or 0 without GPUs. Raises NoRoomError."""


def default_cache_bytes(token_bytes: int, device_bytes: int) -> int:
    return min(CACHE_TOKENS * token_bytes, int(CACHE_SHARE * device_bytes))


@dataclass(frozen=True)
class Footprint:
    """Holds the sizes of a model that decide how much memory it takes."""

    weight_bytes: int
    token_bytes: int = 0  # of one token in a cache
    layer_bytes: int = 0  # of one token's activations in one layer
    layers: int = 0
    cache_setting: str = "engine.prefix_cache_mb"

    def inference(self, what: str) -> Need:
        return Need(what, PROCESS_BYTES + self.weight_bytes + GPU_BATCH_TOKENS * self.layer_bytes)

    def conversion(self, what: str, to_fp4: bool) -> Need:
        """Returns what a conversion needs.

        The gate holds both models, and the quantiser holds one block and its Hessians in FP32.
        """
        besides = FP4_SHARE + 8 / max(self.layers, 8) if to_fp4 else 0
        return Need(what, self.inference(what).size_bytes + int(besides * self.weight_bytes))

    def replicas(self, what: str, settings: Settings, cache_mb: int | None, device_bytes: int) -> Need:
        cache = default_cache_bytes(self.token_bytes, device_bytes) if cache_mb is None else cache_mb << 20
        activations = (settings.serve.batch_tokens or GPU_BATCH_TOKENS) * self.layer_bytes
        size = PROCESS_BYTES + self.weight_bytes + cache + activations
        return Need(what, size, settings.serve.replica_range[0], settings.serve.gpus, "serve.gpus")

    def training(self, settings: Settings, pass_tokens: int) -> Need:
        size = self._training_weights(settings) + pass_tokens * self._training_token(settings)
        train = settings.train
        return Need("training", PROCESS_BYTES + size, train.workers, train.gpus, "train.gpus", separate_gpus=True)

    def step_tokens(self, settings: Settings, device_bytes: int) -> int:
        """Returns the most tokens that a worker's training pass should have, or 0 where that is not known."""
        room = TRAINING_SHARE * max(0, device_bytes - PROCESS_BYTES - self._training_weights(settings))
        return min(GPU_BATCH_TOKENS, int(room / self._training_token(settings))) if self.layer_bytes else 0

    def _training_weights(self, settings: Settings) -> int:
        if settings.model.full:  # FP32 weights, their gradients and AdamW's two moments
            return 8 * self.weight_bytes
        shards = settings.train.workers if settings.train.strategy == "fsdp" else 1
        return int(1.1 * self.weight_bytes * _width(settings) / shards)  # a tenth for the adapter and its optimizer

    def _training_token(self, settings: Settings) -> int:
        layers = 2 + self.layers // 16 if settings.train.rematerialize else self.layers
        return layers * self.layer_bytes * _width(settings)


def _width(settings: Settings) -> int:
    return 2 if settings.train.precision == "fp32" else 1
