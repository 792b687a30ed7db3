"""A list of kernel calls that runs without returning to Python: to a CPU what a graph is to a GPU."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from quant.cpu.jit import I32, I64, POINTER, Builder, Kernel, launcher

SLOTS = 24  # of a call: its function, then what `Builder` reads


@dataclass(frozen=True)
class Placeholder:
    """Stands for a value that each run gives, such as an address or a number of rows, plus a fixed offset."""

    name: str
    offset: int = 0

    def __add__(self, offset: int) -> "Placeholder":
        return Placeholder(self.name, self.offset + offset)


Argument = int | Placeholder
Call = tuple[Kernel, Argument, Sequence[Argument]]  # with its threads and its arguments


class Program:
    def __init__(self, calls: Sequence[Call]) -> None:
        rows: list[list[Argument]] = [[kernel.address, 0, threads, *arguments] for kernel, threads, arguments in calls]
        table = [
            [x if isinstance(x, Placeholder) else Placeholder("", x) for x in row + [0] * (SLOTS - len(row))]
            for row in rows
        ]
        self._names = sorted({value.name for row in table for value in row})
        self._fixed = np.array([[value.offset for value in row] for row in table], dtype=np.int64)
        self._given = np.array([[self._names.index(value.name) for value in row] for row in table])

    def __call__(self, values: Mapping[str, int]) -> None:
        table = self._fixed + np.array([values[name] if name else 0 for name in self._names])[self._given]
        _runner().alone(ctypes.cast(launcher(), ctypes.c_void_p).value or 0, table.ctypes.data, len(table))


@functools.cache
def _runner() -> Kernel:
    builder = Builder(["launcher", "table", "calls"])

    def function(address: ir.Value, *parameters: ir.Type) -> ir.Value:
        return builder.inttoptr(address, ir.FunctionType(ir.VoidType(), parameters).as_pointer())

    with builder.loop(I64(0), builder.arguments["calls"]) as call:
        row = builder.at(builder.pointer("table"), builder.mul(call, I64(SLOTS)), I64)
        kernel, slots, threads = (
            builder.read(row, I64(0), I64),
            builder.at(row, I64(1), I64),
            builder.read(row, I64(2), I64),
        )
        with builder.if_else(builder.icmp_signed("==", threads, I64(1))) as (alone, together):
            with alone:
                builder.call(function(kernel, POINTER), [slots])
            with together:
                launch = function(builder.arguments["launcher"], I64, POINTER, I32, I32)
                builder.call(launch, [kernel, slots, builder.trunc(threads, I32), I32(0)])
    return Kernel(builder, "portable")
