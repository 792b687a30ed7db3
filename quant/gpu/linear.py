"""An FP4 Linear over the Triton kernels."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from quant.gpu.kernels import expand_kernel, fused_kernel
from quant.linear import PackedLinear
from quant.nvfp4 import FP4Weight

FUSED_ROWS = 64  # published 4-bit kernels stop beating a dense GEMM between 64 and 128 rows
BLOCK_N, BLOCK_K = 64, 128
PROGRAMS = 256  # about two for each multiprocessor of a large GPU


class TritonFP4Linear(PackedLinear):
    """The rows of `weights`, one after another, as one layer."""

    packed: Tensor
    scales: Tensor
    offsets: Tensor | None

    def __init__(self, weights: Sequence[FP4Weight], bias: Tensor | None, fused: bool) -> None:
        packed = torch.cat([weight.packed for weight in weights])
        super().__init__(len(packed), 2 * packed.shape[1])
        self.fused = fused
        self.kernel = "FP4 weights, Triton expand then GEMM" + (
            f"; fused Triton W4A16 GEMM up to {FUSED_ROWS} rows" if fused else ""
        )
        self.register_buffer("packed", packed)
        self.register_buffer("scales", torch.cat([weight.scale.view(torch.uint8) for weight in weights]))
        self.register_buffer("row_scale", torch.cat([(1 / w.global_scale).expand(w.shape[0]) for w in weights]))
        self.register_buffer("offsets", None if bias is None else bias.detach())

    def expand(self, dtype: torch.dtype) -> Tensor:
        """A dense copy for one product. Torch's allocator hands the same memory to the next layer."""
        n, k = self.out_features, self.in_features
        dense = self.packed.new_empty(n, k, dtype=dtype)
        grid = triton.cdiv(n, BLOCK_N), triton.cdiv(k, BLOCK_K)
        expand_kernel[grid](self.packed, self.scales, self.row_scale, dense, n, k, BLOCK_N, BLOCK_K)
        return dense

    def multiply(self, x: Tensor) -> Tensor:
        m, n, k = x.numel() // self.in_features, self.out_features, self.in_features
        bias = None if self.offsets is None else self.offsets.to(x.dtype)
        if not self.fused or m > FUSED_ROWS:
            return torch.nn.functional.linear(x, self.expand(x.dtype), bias)
        panels = triton.cdiv(n, BLOCK_N)
        splits = max(1, min(PROGRAMS // panels, k // (4 * BLOCK_K)))
        sums = x.new_empty(splits, *x.shape[:-1], n, dtype=torch.float32 if splits > 1 else x.dtype)
        blocks = max(16, triton.next_power_of_2(m)), BLOCK_N, BLOCK_K
        fused_kernel[panels, splits](x.contiguous(), self.packed, self.scales, self.row_scale, sums, m, n, k, *blocks)
        out = sums.sum(0).to(x.dtype) if splits > 1 else sums[0]
        return out if bias is None else out + bias

    def multiply_transposed(self, grad: Tensor) -> Tensor:
        return grad @ self.expand(grad.dtype)
