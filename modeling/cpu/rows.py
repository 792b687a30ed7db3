"""RMS norm, rotary embedding and SwiGLU, each in one pass over FP32 rows of a multiple of 16 values."""

import functools
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from quant.cpu.jit import F32, FLOATS, I32, I64, LANES, Builder, Kernel, float_bits, supported_isas

HALF = ir.VectorType(F32, LANES // 2)


class _Rows(Builder):
    """Each part takes an equal run of the rows."""

    names: tuple[str, ...]

    def __init__(self) -> None:
        super().__init__([*self.names, "rows", "width"])
        self.width = self.arguments["width"]
        ends = (self.mul(self.arguments["rows"], self.add(self.part, I64(i))) for i in (0, 1))
        with self.loop(*(self.sdiv(end, self.parts) for end in ends)) as row:
            self.row(row)

    def row(self, row: Any) -> None:
        raise NotImplementedError

    def start(self, name: str, row: Any, stride: Any) -> Any:
        return self.at(self.pointer(name), self.mul(row, stride), F32)

    def vectors(self) -> Any:
        return self.loop(I64(0), self.sdiv(self.width, I64(LANES)))


class _Norm(_Rows):
    names = "x", "gain", "out", "eps"

    def row(self, row: Any) -> None:
        x, out = (self.start(name, row, self.width) for name in ("x", "out"))
        squares = self.variable(FLOATS(0.0))
        with self.vectors() as at:
            value = self.read(x, at, FLOATS)
            self.store(self.fma(value, value, self.load(squares, typ=FLOATS)), squares)
        lanes = [self.extract_element(self.load(squares, typ=FLOATS), I32(lane)) for lane in range(LANES)]
        mean = self.fdiv(functools.reduce(self.fadd, lanes), self.sitofp(self.width, F32))
        root = self.intrinsic("llvm.sqrt.f32", F32, self.fadd(mean, self.real("eps")))
        factor = self.splat(self.fdiv(F32(1.0), root))
        with self.vectors() as at:
            gain = self.read(self.pointer("gain"), at, FLOATS)
            self.write(self.fmul(self.fmul(self.read(x, at, FLOATS), factor), gain), out, at)


class _Rotate(_Rows):
    names = "x", "cos", "sin", "stride", "heads"

    def row(self, row: Any) -> None:
        x, half = self.start("x", row, self.arguments["stride"]), self.sdiv(self.width, I64(LANES))
        with self.vectors() as at:
            cos, sin = (self.read(self.start(name, row, self.width), at, HALF) for name in ("cos", "sin"))
            with self.loop(I64(0), self.arguments["heads"]) as head:
                places = [self.index(self.index(head, 2, side), half, at) for side in (0, 1)]
                a, b = (self.read(x, place, HALF) for place in places)
                self.write(self.fsub(self.fmul(a, cos), self.fmul(b, sin)), x, places[0])
                self.write(self.fadd(self.fmul(b, cos), self.fmul(a, sin)), x, places[1])


class _Swiglu(_Rows):
    names = "x", "out"

    def row(self, row: Any) -> None:
        gates, ups = (self.start("x", self.index(row, 2, side), self.width) for side in (0, 1))
        with self.vectors() as at:
            gate = self.read(gates, at, FLOATS)
            silu = self.fdiv(gate, self.fadd(FLOATS(1.0), self.exp(self.fneg(gate))))
            self.write(self.fmul(silu, self.read(ups, at, FLOATS)), self.start("out", row, self.width), at)


@functools.cache
def _kernel(builder: type[_Rows]) -> Kernel:
    return Kernel(builder(), supported_isas()[0])


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    _kernel(_Norm)(x.data_ptr(), gain.data_ptr(), out.data_ptr(), float_bits(eps), x.numel() // width, width)
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place. x [tokens, heads, dim] may have gaps between its tokens; cos and sin hold [tokens, dim]."""
    tokens, heads, dim = x.shape
    _kernel(_Rotate)(x.data_ptr(), cos.data_ptr(), sin.data_ptr(), x.stride(0), heads, tokens, dim)


def swiglu(gate_and_up: Tensor) -> Tensor:
    rows, width = gate_and_up.shape
    out = torch.empty(rows, width // 2, dtype=torch.float32)
    _kernel(_Swiglu)(gate_and_up.data_ptr(), out.data_ptr(), rows, width // 2)
    return out
