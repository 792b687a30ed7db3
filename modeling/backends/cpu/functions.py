"""The row kernels as functions of FP32 tensors, with the gradients that an adapter needs."""

from typing import Any

import torch
from torch import Tensor

from modeling.backends.cpu import kernels
from quant.checks import dense_rows, float_rows, floats, require
from quant.cpu.jit import LANES, float_bits


def _run(builder: type, tensors: list[Tensor], *sizes: int) -> None:
    """Launches a row kernel. The last of `sizes` is the width of a row."""
    require(sizes[-1] % LANES == 0, "the width of a row must be a multiple of 16")
    kernels.compiled(builder)(*[tensor.data_ptr() for tensor in tensors], *sizes)


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


class _Function(torch.autograd.Function):
    @classmethod
    def call(cls, x: Tensor, *others: Any) -> Tensor:
        """Skips autograd where it has no work: at one token, `apply` takes longer than the kernel."""
        return cls.apply(x, *others) if torch.is_grad_enabled() else cls.forward(x, *others)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor | float, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))
        ctx.numbers = [x for x in inputs if not isinstance(x, Tensor)]


class _Norm(_Function):
    @staticmethod
    def forward(x: Tensor, gain: Tensor, eps: float) -> Tensor:
        require(x.dim() and x.shape[-1], "a norm needs rows")
        tensors = [floats("x", x, *x.shape), floats("the gain", gain, width := x.shape[-1]), out := _like(x)]
        _run(kernels.Norm, tensors, float_bits(eps), x.numel() // width, width)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, gain = ctx.saved_tensors
        tensors = [x.contiguous(), gain.contiguous(), floats("the gradient", grad, *x.shape), out := _like(x)]
        _run(kernels.NormGradient, tensors, float_bits(*ctx.numbers), x.numel() // len(gain), len(gain))
        return out, None, None


class _Rotate(_Function):
    @staticmethod
    def forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        tokens, heads, dim = x.shape
        x = float_rows("x", x, tokens, heads, dim)
        cos, sin = (floats("an angle", y[0] if y.shape[:-2] == (1,) else y, tokens, dim) for y in (cos, sin))
        _run(kernels.Rotate, [x, cos, sin, out := _like(x)], x.stride(0), heads * dim, heads, tokens, dim)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor | float, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _Rotate.forward(grad, cos, -sin), None, None


class _Swiglu(_Function):
    @staticmethod
    def forward(gate: Tensor, up: Tensor) -> Tensor:
        rows, width = gate.shape
        gate, up = float_rows("gate", gate, rows, width), float_rows("up", up, rows, width)
        _run(kernels.Swiglu, [gate, up, out := _like(gate)], gate.stride(0), up.stride(0), *gate.shape)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = map(dense_rows, ctx.saved_tensors)
        tensors = [gate, up, floats("the gradient", grad, *gate.shape), to_gate := _like(gate), to_up := _like(up)]
        _run(kernels.SwigluGradient, tensors, gate.stride(0), up.stride(0), *gate.shape)
        return to_gate, to_up


rms_norm = _Norm.call  # x [..., width], a frozen gain [width], eps
rotate = _Rotate.call  # x [tokens, heads, dim], perhaps with gaps between its tokens; cos and sin [tokens, dim]
swiglu = _Swiglu.call  # gate and up [rows, width], perhaps with gaps between their rows
