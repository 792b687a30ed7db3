"""Builds a GPU's linear layers. Each way to multiply FP4 weights is checked once for each shape."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from conf.schema import EngineSettings
from modeling.backends.shortcuts import Shortcuts, check_close
from quant.gpu.linear import Tile, TorchFP4Linear, TritonFP4Linear
from quant.gpu.tuning import Tuner
from quant.layers import LinearLayer, matrix
from quant.nvfp4 import FP4Weight
from quant.swap import joined_bias

ROUNDING, FP8_ROUNDING = 0.01, 0.06  # relative errors of one matmul


@dataclass(frozen=True)
class Proven:
    """Holds what passed its check on the first layer of a shape."""

    tiles: dict[int, Tile]
    fp8: bool


def join_dense(layers: Sequence[LinearLayer]) -> nn.Linear:
    """Returns one frozen layer, so that q, k and v, or gate and up, are one matmul."""
    weight, bias = torch.cat([matrix(layer) for layer in layers]), joined_bias(layers)
    joined = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    joined.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        joined.bias = nn.Parameter(bias, requires_grad=False)
    return joined


class FP4Linears:
    def __init__(self, shortcuts: Shortcuts, tuner: Tuner, has_assembly: bool) -> None:
        self._shortcuts, self._tuner, self._has_assembly = shortcuts, tuner, has_assembly
        self._proven: dict[Hashable, Proven | None] = {}

    @torch.no_grad()
    def build(
        self, weights: Sequence[FP4Weight], bias: Tensor | None, engine: EngineSettings, dtype: torch.dtype
    ) -> nn.Linear:
        layer = TritonFP4Linear(weights, bias, self._has_assembly)
        key = layer.out_features, layer.in_features, bias is None, dtype, engine.fused_gemm, engine.activations
        if key not in self._proven:
            self._proven[key] = self._prove(layer, TorchFP4Linear(weights, bias), engine, dtype)
        if proven := self._proven[key]:
            layer.tiles, layer.fp8 = proven.tiles, proven.fp8
        chosen = layer if proven else TorchFP4Linear(weights, bias)
        chosen.dtype = dtype
        return chosen

    def _prove(
        self, layer: TritonFP4Linear, plain: TorchFP4Linear, engine: EngineSettings, dtype: torch.dtype
    ) -> Proven | None:
        attempt, random = self._shortcuts.attempt, torch.Generator().manual_seed(0)

        def check(multiply: Callable[[Tensor], Tensor], rows: int = 19, tolerance: float = ROUNDING) -> None:
            x = torch.randn(rows, layer.in_features, generator=random).to(layer.words.device, dtype)
            check_close(multiply(x), plain.multiply(x), tolerance=tolerance)

        def check_tiles(tiles: dict[int, Tile]) -> None:
            for rows, tile in tiles.items():
                check(functools.partial(layer.fused, tile=tile), rows - 3)

        if not attempt("FP4 expansion", lambda: layer.expanded, check):
            return None
        if engine.activations == "fp8":
            check_fp8 = functools.partial(check, tolerance=FP8_ROUNDING)
            layer.fp8 = attempt("FP8 matmul", lambda: layer.in_fp8, check_fp8) is not None
        tiles = attempt("fused FP4 matmul", lambda: self._tuner.tiles(layer, dtype), check_tiles, engine.fused_gemm)
        return Proven(tiles or {}, layer.fp8)
