"""The backend for a machine with a GPU."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import ClassVar

import torch
import triton.testing
from torch import Tensor, nn

from conf.schema import EngineSettings
from modeling.backends.attention_check import check_attention
from modeling.backends.base import Backend, Forward
from modeling.backends.cuda import sampling
from modeling.backends.cuda.graphs import Buckets, Graphs, Replay
from modeling.backends.cuda.inputs import Inputs, KernelAttention
from modeling.backends.cuda.linears import FP4Linears, join_dense
from modeling.backends.cuda.stack import Stack, is_stackable
from modeling.backends.placement import GPU_BATCH_TOKENS, default_cache_bytes
from modeling.backends.sampling import Choice, Draw
from modeling.tree.attention import Attention, Heads, TiledAttention
from modeling.tree.cache import PrefixCache
from modeling.tree.decoder import Decoder
from quant.gpu.tuning import Tuner
from quant.layers import LinearLayer, StoredFP4
from quant.swap import joined_bias


class CudaBackend(Backend):
    training_precision, repeat_tolerance = "bf16", 1e-5  # on a GPU, sums come in no fixed order
    batch_tokens, prefill_tokens = GPU_BATCH_TOKENS, 2048
    narrow: ClassVar = torch.bfloat16  # the type that autocast computes in
    buckets: ClassVar = Buckets()

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__(device or torch.device("cuda", torch.cuda.current_device()))

    def computes_in_fp32(self, engine: EngineSettings) -> bool:
        return engine.activations == "fp32"

    def linear(self, layers: Sequence[LinearLayer], engine: EngineSettings, dtype: torch.dtype) -> nn.Linear | None:
        if weights := [layer.fp4.to(self.device) for layer in layers if isinstance(layer, StoredFP4)]:
            return self._fp4.build(weights, joined_bias(layers), engine, dtype)
        return join_dense(layers) if layers[1:] else None

    @functools.cached_property
    def _fp4(self) -> FP4Linears:
        is_nvidia = torch.version.hip is None and torch.cuda.get_device_capability(self.device) >= (8, 0)
        return FP4Linears(self.shortcuts, Tuner(self.describe(), self.time), has_assembly=is_nvidia)

    def time(self, work: Callable[[], object]) -> float:
        """Returns the seconds that the device takes for `work`, with a cold cache and without the launch."""
        return triton.testing.do_bench(work, warmup=1, rep=5, return_mode="median") / 1000

    def attention(self, heads: Heads, engine: EngineSettings) -> Attention:
        check = functools.partial(check_attention, heads=heads, device=self.device)
        kernel = KernelAttention(heads, self.device)
        plain = functools.partial(TiledAttention, device=self.device)
        return self.shortcuts.attempt("attention kernel", lambda: kernel, check, _kernels_switch(engine)) or plain

    def training_attention(self, heads: Heads, engine: EngineSettings) -> Attention:
        def check(attention: Attention) -> None:
            for dtype in {heads.dtype, self.narrow}:
                check_attention(attention, replace(heads, dtype=dtype), self.device, gradients=True)

        kernel = KernelAttention(heads, self.device, gradients=True)
        proven = self.shortcuts.attempt("training attention kernel", lambda: kernel, check, engine.tree_kernel)
        return proven or super().training_attention(heads, engine)

    def stack(
        self,
        decoder: Decoder,
        cache: PrefixCache | None,
        attention: Attention,
        engine: EngineSettings,
        check: Callable[[Forward], None],
    ) -> Forward | None:
        if not (isinstance(attention, KernelAttention) and is_stackable(decoder.module)):
            return None
        stack = self.shortcuts.attempt("fused layers", lambda: Stack(decoder, cache), check, _kernels_switch(engine))
        if not stack:
            return None

        def graphs() -> Graphs:
            inputs = Inputs(decoder.heads, self.device)
            return Graphs(stack, inputs, cache.capacity if cache else 0, self.buckets, self._capturing())

        if engine.cuda_graphs is False and not cache:  # as in a chat model's other passes, so it is not reported
            return stack
        return self.shortcuts.attempt("CUDA graphs", graphs, check, engine.cuda_graphs) or stack

    def _capturing(self) -> Callable[[Callable[[], Tensor]], Replay]:
        """Returns what captures graphs that share one pool of memory."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

        def capture(compute: Callable[[], Tensor]) -> Replay:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                compute()  # it compiles kernels and allocates workspaces, which a capture may not do
                graph = torch.cuda.CUDAGraph()
                # Not torch.cuda.graph, which collects garbage and empties the allocator's cache for every size.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    states = compute()
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)

            def replay() -> Tensor:
                graph.replay()
                return states

            return replay

        return capture

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Choice]:
        return sampling.sample(logits, draws)

    def calibrating(self) -> AbstractContextManager[object]:
        return self.autocast(True)

    def cache_bytes(self, token_bytes: int, least_mb: int) -> int:
        """Returns the size of a cache. A GPU that other processes have filled gets a smaller one, and no error."""
        wanted = min(default_cache_bytes(token_bytes, self.device_bytes()), self.free_bytes() // 2)
        return max(least_mb << 20, wanted)

    def device_bytes(self) -> int:
        return min(torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))

    def free_bytes(self) -> int:
        ours_but_idle = torch.cuda.memory_reserved(self.device) - self.resident_bytes()
        return torch.cuda.mem_get_info(self.device)[0] + ours_but_idle

    def resident_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def peak_memory(self) -> dict[str, int]:
        return {
            "peak_allocated_bytes": torch.cuda.max_memory_allocated(self.device),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(self.device),
        }

    def reset_peak_memory(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def random_state(self) -> list[int] | None:
        return torch.cuda.get_rng_state(self.device).tolist()

    def set_random_state(self, state: list[int]) -> None:
        torch.cuda.set_rng_state(torch.tensor(state, dtype=torch.uint8), self.device)


def _kernels_switch(engine: EngineSettings) -> bool | None:
    """Graphs are captured over the kernels, so asking for them asks for those too."""
    return engine.cuda_graphs or engine.tree_kernel
