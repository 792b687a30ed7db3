"""Times the fused FP4 matmul's tiles on the user's own device, once for each shape, and remembers the fastest."""

import functools
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple

import torch
import triton

from conf.home import home
from quant.gpu.linear import Tile, TritonFP4Linear
from quant.gpu.packing import TILE_COLUMNS

log = logging.getLogger("seatrial")

VERSION = 1  # of the kernel and its candidates: older timings are not read
ROWS = 16, 32, 64, 128, 256, 512  # published 4-bit kernels stop beating a dense GEMM between 64 and 256 rows
SHAPES = (64, 4), (128, 4), (128, 8)  # outputs and warps
SPLITS = 1, 2, 4, 8

Timer = Callable[[Callable[[], object]], float]


def candidates(rows: int, inputs: int) -> list[Tile]:
    block = min(rows, 128)
    splits = [count for count in SPLITS if count == 1 or (rows == block and 2 * count * TILE_COLUMNS <= inputs)]
    # Four warps have too few registers for the sums of the largest tile.
    shapes = [(outputs, warps) for outputs, warps in SHAPES if block * outputs <= 2048 * warps]
    return [Tile(block, outputs, warps, count) for outputs, warps in shapes for count in splits]


class Tuner:
    def __init__(self, device_name: str, timer: Timer, rows: Sequence[int] = ROWS) -> None:
        name = re.sub(r"\W+", "-", f"{device_name} triton {triton.__version__} v{VERSION}")
        self._folder, self._timer, self._rows = home() / "tuning" / name, timer, rows

    def tiles(self, layer: TritonFP4Linear, dtype: torch.dtype) -> dict[int, Tile]:
        """Returns the fastest tile for each number of rows, up to where expanding the weights is faster."""
        activations = "fp8" if layer.fp8 else str(dtype).removeprefix("torch.")
        path = self._folder / f"{layer.out_features}x{layer.in_features}-{activations}.json"
        try:
            return {int(rows): Tile(*tile) for rows, tile in json.loads(path.read_bytes()).items()}
        except (OSError, ValueError, TypeError):
            log.info(f"Timing the FP4 matmul for {path.stem}, once.")
        tiles = self._measure(layer, dtype)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")  # replicas may start together
            draft.write_text(json.dumps({rows: astuple(tile) for rows, tile in tiles.items()}))
            draft.replace(path)
        except OSError as error:
            log.warning(f"The timings could not be kept in {path.parent}: {error.strerror}.")
        return tiles

    def _measure(self, layer: TritonFP4Linear, dtype: torch.dtype) -> dict[int, Tile]:
        tiles = {}
        for rows in self._rows:
            x = torch.ones(rows, layer.in_features, dtype=dtype, device=layer.words.device)
            times = {tile: self._time(layer, x, tile) for tile in candidates(rows, layer.in_features)}
            best = min(times, key=times.__getitem__)
            if times[best] > self._timer(functools.partial(layer.expanded, x)):
                break
            tiles[rows] = best
        return tiles

    def _time(self, layer: TritonFP4Linear, x: torch.Tensor, tile: Tile) -> float:
        try:
            return self._timer(functools.partial(layer.fused, x, tile))
        except triton.OutOfResources:  # this device has too little shared memory for it
            return float("inf")
