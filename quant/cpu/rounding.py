"""`quant.rounding.round_block` as one kernel. In torch, its many small passes are most of a CPU's quantising time."""

import functools
import math

import torch
from llvmlite import ir
from torch import Tensor

from quant.checks import floats, require
from quant.cpu.jit import F32, FLOATS, I64, INTS, LANES, Builder, Kernel, supported_isas
from quant.nvfp4 import BLOCK, MAX_VALUE


class _RoundBlock(Builder):
    """Builds the kernel that rounds one block. Each lane is a row of the matrix."""

    def __init__(self) -> None:
        super().__init__(["block", "candidates", "hessian", "spread", "values", "scale", "strips", "count"])
        strips, errors = self.arguments["strips"], self.stack(FLOATS, BLOCK)
        ends = (self.sdiv(self.mul(strips, self.add(self.part, I64(i))), self.parts) for i in (0, 1))
        with self.loop(*ends) as self.strip:
            best, least = self.variable(self.get("candidates", I64(0))), self.variable(FLOATS(math.inf))
            with self.loop(I64(0), self.arguments["count"]) as candidate:
                scale, loss = self.get("candidates", candidate), FLOATS(0.0)
                for k in range(BLOCK):
                    self.write(self.round(self.get("block", I64(k)), scale)[1], errors, I64(k))
                for k in range(BLOCK):
                    row = FLOATS(0.0)
                    for j in range(BLOCK):
                        row = self.fma(self.entry("hessian", k, j), self.read(errors, I64(j), FLOATS), row)
                    loss = self.fma(row, self.read(errors, I64(k), FLOATS), loss)
                better = self.fcmp_ordered("<", loss, self.load(least, typ=FLOATS))
                for room, value in ((least, loss), (best, scale)):
                    self.store(self.select(better, value, self.load(room, typ=FLOATS)), room)
            self.put("scale", I64(0), scale := self.load(best, typ=FLOATS))
            with self.loop(I64(0), I64(BLOCK)) as column:
                value, error = self.round(self.get("block", column), scale)
                self.put("values", column, value)
                self.put("block", column, error)
                with self.loop(self.add(column, I64(1)), I64(BLOCK)) as later:
                    moved = self.fmul(self.entry("spread", column, later), error)
                    self.put("block", later, self.fsub(self.get("block", later), moved))

    def get(self, name: str, row: ir.Value) -> ir.Value:
        return self.read(self.pointer(name), self.index(row, self.arguments["strips"], self.strip), FLOATS)

    def put(self, name: str, row: ir.Value, value: ir.Value) -> None:
        self.write(value, self.pointer(name), self.index(row, self.arguments["strips"], self.strip))

    def entry(self, name: str, row: ir.Value, column: ir.Value) -> ir.Value:
        return self.splat(self.read(self.pointer(name), self.index(row, BLOCK, column), F32))

    def round(self, weight: ir.Value, scale: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Rounds as `nvfp4.round_values` does. Returns the value, and what it leaves of the weight."""
        x = self.fdiv(weight, scale)
        for order, bound in ((">", FLOATS(MAX_VALUE)), ("<", FLOATS(-MAX_VALUE))):
            x = self.select(self.fcmp_ordered(order, x, bound), bound, x)
        exponent = self.greatest(self.and_(self.bitcast(x, INTS), INTS(0x7F800000)), INTS(127 << 23))
        shifter = self.bitcast(self.add(exponent, INTS((22 << 23) + (1 << 22))), FLOATS)
        value = self.fsub(self.fadd(x, shifter), shifter)
        return value, self.fsub(weight, self.fmul(value, scale))


@functools.cache
def _kernel() -> Kernel:
    return Kernel(_RoundBlock(), supported_isas()[0])


def round_block(block: Tensor, candidates: Tensor, hessian: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Does what `quant.rounding.round_block` does, for a contiguous FP32 `block` whose N is a multiple of 16."""
    steps, rows = candidates.shape
    require(floats("the block", block, BLOCK, rows) is block, "the block must have no gaps")
    require(steps and rows % LANES == 0, "there must be a candidate, and a multiple of 16 rows")
    squares = (floats("a square", square, BLOCK, BLOCK) for square in (hessian, spread))
    values, scale = torch.empty(BLOCK, rows, dtype=torch.float32), torch.empty(rows, dtype=torch.float32)
    tensors = block, floats("the candidates", candidates, steps, rows), *squares, values, scale
    _kernel()(*(tensor.data_ptr() for tensor in tensors), len(scale) // LANES, len(candidates))
    return values, scale
