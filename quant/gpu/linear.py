"""FP4 linear layers for a GPU: over the Triton kernels, and the plain one that they are held against."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from torch.nn.functional import linear

from quant.gpu.kernels import expand_kernel, matmul_kernel, to_fp8_kernel
from quant.gpu.packing import TILE_COLUMNS, TILE_ROWS, repack
from quant.linear import PackedLinear
from quant.nvfp4 import MAX_SCALE, MAX_VALUE, FP4Weight

FP8 = torch.float8_e4m3fn
EXPAND_ROWS = 32


@dataclass(frozen=True)
class Tile:
    """Says how the fused matmul is launched."""

    rows: int
    outputs: int
    warps: int
    splits: int  # of K


class _FP4Linear(PackedLinear):
    """Holds the rows of `weights`, one after another, as one layer."""

    offsets: Tensor | None

    def __init__(self, weights: Sequence[FP4Weight], bias: Tensor | None) -> None:
        super().__init__(sum(weight.check().shape[0] for weight in weights), weights[0].shape[1], bias)
        self.register_buffer("row_scale", torch.cat([(1 / w.global_scale).expand(w.shape[0]) for w in weights]))
        self.register_buffer("offsets", None if bias is None else bias.detach().to(self.row_scale.device))

    def multiply(self, x: Tensor) -> Tensor:
        """Expands a dense copy for one matmul. Torch's allocator hands the same memory to the next layer."""
        return linear(x, self.expand(x.dtype), None if self.offsets is None else self.offsets.to(x.dtype))


class TorchFP4Linear(_FP4Linear):
    """Multiplies with torch alone, so it needs no compiler."""

    kernel = "FP4 weights, expanded by torch, then GEMM"
    packed: Tensor
    scales: Tensor

    def __init__(self, weights: Sequence[FP4Weight], bias: Tensor | None) -> None:
        super().__init__(weights, bias)
        self.register_buffer("packed", torch.cat([weight.packed for weight in weights]))
        self.register_buffer("scales", torch.cat([weight.scale.view(torch.uint8) for weight in weights]))

    def expand(self, dtype: torch.dtype) -> Tensor:
        return FP4Weight(self.packed, self.scales.view(FP8), 1 / self.row_scale[:, None]).expand().to(dtype)


class TritonFP4Linear(_FP4Linear):
    """Few rows are multiplied with weights that are decoded in registers; many, with an expanded copy."""

    words: Tensor
    scales: Tensor
    fp8_scales: Tensor
    arrived: Tensor

    def __init__(self, weights: Sequence[FP4Weight], bias: Tensor | None, assembly: bool) -> None:
        super().__init__(weights, bias)
        self.assembly = assembly
        self.tiles: dict[int, Tile] = {}  # by the most rows that each is for, ascending
        self.fp8 = False
        scale = torch.cat([weight.scale.float() for weight in weights])
        words, scales = repack(torch.cat([weight.packed for weight in weights]), scale)
        self.register_buffer("words", words)
        self.register_buffer("scales", scales)
        # The factor that takes a row's largest weight to E4M3's largest value, and the one that takes it back.
        narrowing = MAX_SCALE / (MAX_VALUE * scale.abs().amax(1).clamp(min=1e-6))
        self.register_buffer("fp8_scales", torch.stack([narrowing, self.row_scale / narrowing]))
        self.register_buffer("arrived", words.new_zeros(len(words), dtype=torch.int32))

    @property
    def kernel(self) -> str:  # type: ignore[override]
        fused = f"; fused Triton W4A16 GEMM up to {max(self.tiles)} rows" if self.tiles else ""
        return f"FP4 weights, Triton expand then {'FP8 ' if self.fp8 else ''}GEMM{fused}"

    def expand(self, dtype: torch.dtype) -> Tensor:
        n, k = self.out_features, self.in_features
        dense, factors = self.words.new_empty(n, k, dtype=dtype), self.fp8_scales[0] if dtype == FP8 else self.row_scale
        grid = triton.cdiv(k, TILE_COLUMNS), triton.cdiv(n, EXPAND_ROWS)
        expand_kernel[grid](self.words, self.scales, factors, dense, n, k, EXPAND_ROWS, self.assembly)
        return dense

    def multiply(self, x: Tensor) -> Tensor:
        self.check_input(x)
        rows = x.reshape(-1, self.in_features)
        tile = next((tile for most, tile in self.tiles.items() if len(rows) <= most), None)
        out = self.fused(rows, tile) if tile else self.expanded(rows)
        return out.view(*x.shape[:-1], self.out_features)

    def expanded(self, x: Tensor) -> Tensor:
        return self.in_fp8(x) if self.fp8 else super().multiply(x)

    def fused(self, x: Tensor, tile: Tile) -> Tensor:
        self.check_input(x)
        (m, k), n = x.shape, self.out_features
        splits = tile.splits if m <= tile.rows else 1
        out, partial = x.new_empty(m, n), x.new_empty(splits * m * n if splits > 1 else 1, dtype=torch.float32)
        assert tile.outputs % TILE_ROWS == 0, "`arrived` has a counter for each row of tiles"
        matmul_kernel[triton.cdiv(m, tile.rows), triton.cdiv(n, tile.outputs), splits](
            x.contiguous(), self.words, self.scales, self.row_scale, self.offsets, out, partial, self.arrived,
            m, n, k, splits, tile.rows, tile.outputs, k % TILE_COLUMNS == 0, self.assembly,
            num_warps=tile.warps, num_stages=3 if tile.rows * x.itemsize <= 64 else 2,  # what shared memory holds
        )  # fmt: skip
        return out

    def in_fp8(self, x: Tensor) -> Tensor:
        """Rounds the weights and the inputs to E4M3, each row under a scale of its own."""
        self.check_input(x)
        m, k = x.shape
        narrow, scales = torch.empty(m, k, dtype=FP8, device=x.device), x.new_empty(m, 1, dtype=torch.float32)
        block = triton.next_power_of_2(k)
        to_fp8_kernel[(m,)](x.contiguous(), narrow, scales, k, block, num_warps=16 if block > 8192 else 8)
        bias = None if self.offsets is None else self.offsets.to(x.dtype)
        return torch._scaled_mm(narrow, self.expand(FP8).T, scales, self.fp8_scales[1:], bias, out_dtype=x.dtype)
