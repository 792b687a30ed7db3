"""Linear layers over the CPU kernel: FP32 in and out, FP4 or BF16 weights."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from quant.checks import require
from quant.cpu.gemm import gemm, panel_strips
from quant.cpu.jit import LANES, Isa, supported_isas
from quant.linear import PackedLinear
from quant.nvfp4 import BLOCK, FP4Weight

Value = TypeVar("Value")  # an integer, or a `Program`'s placeholder for one


class CpuLinear(PackedLinear):
    words: Tensor
    scales: Tensor
    offsets: Tensor

    def __init__(
        self, shape: tuple[int, int], bias: Tensor | None, fp4: bool, bf16_inputs: bool, isa: Isa | None
    ) -> None:
        super().__init__(*shape, bias)
        require(shape[0] and shape[1] and shape[1] % BLOCK == 0, "a matrix needs rows, of a multiple of 16 weights")
        self.isa = isa or supported_isas()[0]
        self.bf16_inputs = bf16_inputs and self.isa == "avx512_bf16"
        self.padded_rows = shape[0] + -shape[0] % (LANES * panel_strips(self.isa))
        self.kernel = (
            f"{'FP4' if fp4 else 'BF16'} weights, {'BF16' if self.bf16_inputs else 'FP32'} inputs, "
            f"FP32 sums, compiled for {self.isa}"
        )
        self.gemm = gemm(self.isa, fp4, self.bf16_inputs)
        self.register_buffer("offsets", self._pad(torch.zeros(shape[0]) if bias is None else bias.float()))

    def _pad(self, rows: Tensor) -> Tensor:
        padding = rows.new_zeros(self.padded_rows - len(rows), *rows.shape[1:])
        return torch.cat([rows.detach(), padding])

    def _to_strips(self, matrix: Tensor) -> Tensor:
        return self._pad(matrix).view(-1, LANES, matrix.shape[1]).transpose(1, 2).contiguous()

    def _from_strips(self, strips: Tensor) -> Tensor:
        return strips.transpose(1, 2).reshape(self.padded_rows, -1)[: self.out_features].contiguous()

    def arguments(self, x: Value, out: Value, rows: Value) -> list[Value | int]:
        """Returns the arguments of `gemm`, given the addresses of `x` and `out`."""
        row_scale, offsets = self.row_scale, self.offsets  # `Module.to` may have narrowed or moved them
        require(row_scale.dtype == offsets.dtype == torch.float32 and offsets.is_cpu, "the layer must stay in FP32")
        weights = [tensor.data_ptr() for tensor in (self.words, self.scales, row_scale, offsets)]
        return [x, *weights, out, rows, self.padded_rows // LANES, self.in_features // BLOCK]

    def multiply(self, x: Tensor) -> Tensor:
        self.check_input(x)
        x = x.to(torch.bfloat16 if self.bf16_inputs else torch.float32).contiguous()
        out = torch.empty(*x.shape[:-1], self.padded_rows, dtype=torch.float32)
        if rows := x.numel() // self.in_features:
            self.gemm(*self.arguments(x.data_ptr(), out.data_ptr(), rows))
        return out if self.padded_rows == self.out_features else out[..., : self.out_features].contiguous()


class CpuFP4Linear(CpuLinear):
    """Holds the rows of `weights`, one after another, as one layer."""

    def __init__(
        self, weights: Sequence[FP4Weight], bias: Tensor | None, bf16_inputs: bool, isa: Isa | None = None
    ) -> None:
        packed = torch.cat([weight.check().packed for weight in weights])
        super().__init__((len(packed), 2 * packed.shape[1]), bias, True, bf16_inputs, isa)
        scales = torch.cat([weight.scale.view(torch.uint8) for weight in weights])
        row_scale = torch.cat([(1 / weight.global_scale).expand(weight.shape[0]) for weight in weights])
        self.register_buffer("words", self._to_strips(packed.view(torch.int32)))
        self.register_buffer("scales", self._to_strips(scales))
        self.register_buffer("row_scale", self._pad(row_scale))

    def expand(self, dtype: torch.dtype) -> Tensor:
        packed = self._from_strips(self.words).view(torch.uint8)
        scale = self._from_strips(self.scales).view(torch.float8_e4m3fn)
        return FP4Weight(packed, scale, 1 / self.row_scale[: self.out_features, None]).expand().to(dtype)


class CpuBF16Linear(CpuLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None, bf16_inputs: bool, isa: Isa | None = None) -> None:
        rows, columns = weight.shape
        super().__init__((rows, columns), bias, False, bf16_inputs, isa)
        self.register_buffer("words", self._to_strips(weight.bfloat16().contiguous().view(torch.int32)))
        self.register_buffer("scales", torch.empty(0))
        self.register_buffer("row_scale", torch.ones(self.padded_rows))

    def expand(self, dtype: torch.dtype) -> Tensor:
        return self._from_strips(self.words).view(torch.bfloat16).to(dtype)

    @functools.cached_property
    def _transposed(self) -> "CpuBF16Linear":
        """It is made at the first backward pass. Both copies together are the size of one in FP32."""
        padded = torch.nn.functional.pad(self.expand(torch.bfloat16).T, (0, -self.out_features % BLOCK))
        return CpuBF16Linear(padded, None, self.bf16_inputs, self.isa)

    def multiply_transposed(self, grad: Tensor) -> Tensor:
        if padding := -self.out_features % BLOCK:
            grad = torch.nn.functional.pad(grad, (0, padding))
        return self._transposed.multiply(grad)
