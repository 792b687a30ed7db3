"""What a device supplies: linear layers, the steps between them, attention, storage, sampling, memory and threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from conf.errors import InputError
from conf.schema import EngineSettings
from modeling.backends.sampling import Choice, Draw
from modeling.backends.shortcuts import Shortcuts
from modeling.tree.attention import Attention, Heads, TiledAttention
from modeling.tree.batch import Batch
from modeling.tree.cache import PrefixCache
from modeling.tree.decoder import Decoder
from quant import rounding
from quant.layers import LinearLayer

Forward = Callable[[Batch], Tensor]  # the final states of a batch's tokens; their keys and values go to the cache


class Backend(ABC):
    device: torch.device
    training_precision: ClassVar[str]  # what `train.precision=auto` means
    repeat_tolerance: ClassVar[float]  # how far two runs of the same training steps may end apart
    batch_tokens: ClassVar[int]  # the default of `serve.batch_tokens`
    prefill_tokens: ClassVar[int]  # and of `chat.prefill_tokens`
    draft_tokens: ClassVar[int] = 0  # and of `chat.draft_tokens`

    def __init__(self, device: torch.device) -> None:
        self.device, self.shortcuts = device, Shortcuts()

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def autocast(self, enabled: bool) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)

    # Layers

    @abstractmethod
    def computes_in_fp32(self, engine: EngineSettings) -> bool:
        """Returns whether activations are FP32 whatever the type of the weights."""

    @abstractmethod
    def linear(self, layers: Sequence[LinearLayer], engine: EngineSettings, dtype: torch.dtype) -> nn.Linear | None:
        """Returns one frozen layer with the rows of all `layers`, for inputs of `dtype`, or None to keep them."""

    def fuse_layers(self, decoder: Decoder, probe: Callable[[], Tensor]) -> None:  # noqa: B027
        """Gives layers a shorter forward pass that takes gradients, if `probe` then gives what it gave before."""

    @abstractmethod
    def attention(self, heads: Heads, engine: EngineSettings) -> Attention:
        """Returns the attention for passes without gradients."""

    def training_attention(self, heads: Heads, engine: EngineSettings) -> Attention:
        return lambda batch: TiledAttention(batch, self.device)

    @abstractmethod
    def stack(
        self,
        decoder: Decoder,
        cache: PrefixCache | None,
        attention: Attention,
        engine: EngineSettings,
        check: Callable[[Forward], None],
    ) -> Forward | None:
        """Returns the whole decoder as one fused pass, if it has such a form and `check` passes it."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Choice]:
        """Returns the next token for each row of FP32 `logits`."""

    # The quantiser's arithmetic

    def gram(self, x: Tensor) -> Tensor:
        return x.T @ x

    def round_block(self, block: Tensor, candidates: Tensor, hessian: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        return rounding.round_block(block, candidates, hessian, spread)

    def calibrating(self) -> AbstractContextManager[object]:
        """Returns the context in which an FP32 block takes the inputs that the model gave it."""
        return nullcontext()

    # Memory and threads

    @abstractmethod
    def cache_bytes(self, token_bytes: int, least_mb: int) -> int:
        """Returns the size of a cache that no setting has sized."""

    @abstractmethod
    def device_bytes(self) -> int:
        """Returns the whole memory of the smallest device of this sort that the process can see."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    def check_room(self, folder: Path) -> None:
        """Refuses weights that cannot fit, before the system ends the process for loading them."""
        needed, free = sum(path.stat().st_size for path in folder.glob("*.safetensors")), self.free_bytes()
        if needed > free:
            raise InputError(
                f"The weights in {folder} take {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of memory are "
                "free: use a smaller or an FP4 model, or a larger machine."
            )

    @abstractmethod
    def resident_bytes(self) -> int: ...

    @abstractmethod
    def peak_memory(self) -> dict[str, int]: ...

    def share_threads(self, threads: int | None) -> None:  # noqa: B027
        """Sets a replica's threads up. Call it on the thread that will compute."""

    def working(self) -> AbstractContextManager[object]:
        """Returns the context in which a replica computes, so that its neighbours know."""
        return nullcontext()

    # The rest

    @abstractmethod
    def describe(self) -> str: ...

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all work that is queued on the device."""

    def random_state(self) -> list[int] | None:
        """Returns the state of the device's own generator, if it has one."""
        return None

    def set_random_state(self, state: list[int]) -> None:  # noqa: B027
        pass
