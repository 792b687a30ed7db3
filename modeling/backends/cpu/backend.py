"""The backend for a machine without a GPU."""

import functools
import platform
import resource
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from conf.schema import EngineSettings
from modeling.backends.attention_check import check_attention
from modeling.backends.base import Backend, Forward
from modeling.backends.cpu import layer, sampling
from modeling.backends.cpu.attention import CpuAttention
from modeling.backends.cpu.cores import CoreShare
from modeling.backends.cpu.stack import Stack, is_stackable
from modeling.backends.sampling import Choice, Draw
from modeling.backends.shortcuts import check_close
from modeling.tree.attention import Attention, Heads, TiledAttention
from modeling.tree.cache import PrefixCache
from modeling.tree.decoder import Decoder
from quant.cpu import rounding
from quant.cpu.jit import LANES
from quant.cpu.linear import CpuBF16Linear, CpuFP4Linear
from quant.layers import LinearLayer, StoredFP4, matrix
from quant.nvfp4 import BLOCK
from quant.swap import joined_bias


def _within_container(size_bytes: int) -> int:
    if (limit := Path("/sys/fs/cgroup/memory.max")).exists() and (most := limit.read_text().strip()).isdigit():
        return min(size_bytes, int(most))
    return size_bytes


class CpuBackend(Backend):
    training_precision, repeat_tolerance = "fp32", 0.0
    batch_tokens, prefill_tokens, draft_tokens = 512, 256, 7

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._share: CoreShare | None = None

    def computes_in_fp32(self, engine: EngineSettings) -> bool:
        return True

    def linear(self, layers: Sequence[LinearLayer], engine: EngineSettings, dtype: torch.dtype) -> nn.Linear | None:
        bias, bf16_inputs = joined_bias(layers), engine.activations != "fp32"
        if weights := [layer.fp4 for layer in layers if isinstance(layer, StoredFP4)]:
            if engine.activations == "fp8":
                self.shortcuts.turn_off("FP8 matmul", "a CPU has none")
            return CpuFP4Linear(weights, bias, bf16_inputs)
        first = matrix(layers[0])
        if first.dtype == torch.bfloat16 and first.shape[1] % BLOCK == 0:
            return CpuBF16Linear(torch.cat([matrix(layer) for layer in layers]), bias, bf16_inputs)
        return None

    def fuse_layers(self, decoder: Decoder, probe: Callable[[], Tensor]) -> None:
        if not (forwards := layer.short_forwards(decoder.module)):
            return
        expected = probe()
        for module, forward in forwards.items():
            module.forward = forward
        if not self.shortcuts.attempt("fused layers", lambda: [probe()], lambda found: check_close(found[0], expected)):
            for module in forwards:
                del module.forward

    def attention(self, heads: Heads, engine: EngineSettings) -> Attention:
        plain = functools.partial(TiledAttention, device=self.device)
        if heads.dim % 8:
            return plain
        check = functools.partial(check_attention, heads=heads, device=self.device)
        return self.shortcuts.attempt("attention kernel", lambda: CpuAttention, check) or plain

    def stack(
        self,
        decoder: Decoder,
        cache: PrefixCache | None,
        attention: Attention,
        engine: EngineSettings,
        check: Callable[[Forward], None],
    ) -> Forward | None:
        if not (cache and attention is CpuAttention and is_stackable(decoder.module)):
            return None
        return self.shortcuts.attempt("native stack", lambda: Stack(decoder.module, cache, self._adjust_threads), check)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Choice]:
        return [sampling.choose(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]

    def gram(self, x: Tensor) -> Tensor:
        """Returns X.T @ X from X rounded to BF16. Our own kernel is several times as fast as torch."""
        columns = nn.functional.pad(x.bfloat16(), (0, 0, 0, -len(x) % BLOCK)).T.contiguous()
        return CpuBF16Linear(columns, None, bf16_inputs=True)(columns)

    def round_block(self, block: Tensor, candidates: Tensor, hessian: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        work = super().round_block if block.shape[1] % LANES else rounding.round_block
        return work(block, candidates, hessian, spread)

    def cache_bytes(self, token_bytes: int, least_mb: int) -> int:
        return least_mb << 20

    def device_bytes(self) -> int:
        return _within_container(psutil.virtual_memory().total)

    def free_bytes(self) -> int:
        return _within_container(psutil.virtual_memory().available)

    def resident_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def peak_memory(self) -> dict[str, int]:
        if sys.platform == "linux":  # there, getrusage also counts the process that started this one
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            return {"peak_rss_bytes": int(status["VmHWM"].split()[0]) * 1024}
        return {"peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}

    def share_threads(self, threads: int | None) -> None:
        self._share = CoreShare(threads)
        # A pass may take seconds, and a neighbour that wakes in the middle of it should not wait for its cores.
        nn.modules.module.register_module_forward_pre_hook(lambda *_: self._adjust_threads())

    def working(self) -> AbstractContextManager[object]:
        return self._share.working() if self._share else nullcontext()

    def _adjust_threads(self) -> None:
        if self._share:
            self._share.adjust()

    def describe(self) -> str:
        return f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"
