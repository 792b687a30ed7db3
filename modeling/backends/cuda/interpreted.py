"""The CUDA backend on CPU tensors, in Triton's interpreter. It is for tests, and needs TRITON_INTERPRET=1.

The interpreter runs neither inline assembly nor BF16 arithmetic, so give it models in FP32 or FP16.
"""

import functools
import time
from collections.abc import Callable
from typing import ClassVar

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from modeling.backends.cpu.backend import CpuBackend
from modeling.backends.cuda.backend import CudaBackend
from modeling.backends.cuda.graphs import Buckets, Replay
from modeling.backends.cuda.linears import FP4Linears
from quant.gpu.tuning import Tuner

_convert, _patch_once = interpreter.InterpreterBuilder.create_fp_to_fp, functools.cache(interpreter._patch_lang)


def _convert_rightly(
    builder: interpreter.InterpreterBuilder, source: interpreter.TensorHandle, target: tl.dtype, rounding: object
) -> interpreter.TensorHandle:
    """Converts as a GPU does.

    The interpreter's own rounding to FP8 drops a carry into the exponent, which halves the number.
    """
    if target.scalar != tl.float8e4nv:
        return _convert(builder, source, target, rounding)
    rounded = torch.from_numpy(source.data).to(torch.float8_e4m3fn)
    return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), target.scalar)


def _call_quickly(function: interpreter.InterpretedFunction, *args: object, **kwargs: object) -> object:
    """Calls a kernel's helper function.

    The interpreter patches the whole language again at each call inside a kernel, which takes most of its time.
    """
    _patch_once(function.fn)
    return function.rewrite()(*args, **kwargs)


def patch_interpreter() -> None:
    interpreter.InterpreterBuilder.create_fp_to_fp = _convert_rightly
    interpreter.InterpretedFunction.__call__ = _call_quickly


class InterpretedBackend(CudaBackend):
    narrow: ClassVar = torch.float16
    buckets: ClassVar = Buckets(replies=(1, 4), tokens=(16, 32))

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._host = CpuBackend()
        patch_interpreter()

    @functools.cached_property
    def _fp4(self) -> FP4Linears:
        return FP4Linears(self.shortcuts, Tuner(self.describe(), self.time, rows=(16,)), has_assembly=False)

    def time(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def _capturing(self) -> Callable[[Callable[[], Tensor]], Replay]:
        """Returns a stand-in for capturing.

        Like a graph, `compute` holds the tensors and the Python values of its capture, and sees nothing later.
        """
        return lambda compute: compute

    def cache_bytes(self, token_bytes: int, least_mb: int) -> int:
        return self._host.cache_bytes(token_bytes, least_mb)

    def device_bytes(self) -> int:
        return self._host.device_bytes()

    def free_bytes(self) -> int:
        return self._host.free_bytes()

    def resident_bytes(self) -> int:
        return self._host.resident_bytes()

    def peak_memory(self) -> dict[str, int]:
        return self._host.peak_memory()

    def reset_peak_memory(self) -> None:
        pass  # a process's peak cannot be reset

    def describe(self) -> str:
        return "Triton's interpreter"

    def synchronize(self) -> None:
        pass  # nothing is queued

    def random_state(self) -> list[int] | None:
        return None
