"""Compiles LLVM IR for this processor and runs it on torch's own threads."""

import ctypes
import functools
import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal

import torch
from llvmlite import binding, ir

Isa = Literal["avx512_bf16", "avx512", "avx2", "portable"]

LANES = 16  # of every vector; LLVM splits it over narrower registers
I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
BYTES, INTS, FLOATS = (ir.VectorType(lane, LANES) for lane in (I8, I32, F32))
POINTER = ir.PointerType()
_PART = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_LAUNCHER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# The processor features that each instruction set needs, best first.
_FEATURES: dict[Isa, tuple[str, ...]] = {
    "avx512_bf16": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16"),
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "avx2": ("avx2", "fma", "f16c"),
    "portable": (),
}


@functools.cache
def supported_isas() -> tuple[Isa, ...]:
    """Returns the instruction sets that this processor runs, best first.

    `ATEN_CPU_CAPABILITY` caps ours as it does torch's.
    """
    host, isas = binding.get_host_cpu_features(), list(_FEATURES)
    caps: dict[str | None, Isa] = {"avx2": "avx2", "default": "portable"}
    best = caps.get(os.environ.get("ATEN_CPU_CAPABILITY"), isas[0])
    return tuple(isa for isa in isas[isas.index(best) :] if all(host.get(need) for need in _FEATURES[isa]))


def float_bits(value: float) -> int:
    return struct.unpack("i", struct.pack("f", value))[0]


class Builder(ir.IRBuilder):
    """Writes the body of a kernel. It runs once for each `part` of `parts`, with integer `arguments`."""

    def __init__(self, names: Sequence[str]) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), "part")
        super().__init__(function.append_basic_block())
        slots = function.args[0]  # [next part, parts, *arguments]
        self.part = self.atomic_rmw("add", slots, I64(1), "monotonic")
        self.parts, *values = (self.read(slots, I64(slot + 1), I64) for slot in range(len(names) + 1))
        self.arguments = dict(zip(names, values, strict=True))
        # OpenMP may grant fewer threads than were asked for, so each goes on until no part is left.
        with self.if_then(self.icmp_signed(">=", self.part, self.parts)):
            self.ret_void()

    def finish(self) -> ir.Module:
        self.call(self.function, self.function.args)
        self.ret_void()
        return self.module

    def pointer(self, name: str) -> ir.Value:
        return self.inttoptr(self.arguments[name], POINTER)

    def at(self, base: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
        return self.gep(base, [index], source_etype=kind)

    def read(self, base: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
        return self.load(self.at(base, index, kind), typ=kind, align=1)

    def write(self, value: ir.Value, base: ir.Value, index: ir.Value) -> None:
        self.store(value, self.at(base, index, value.type), align=1)

    def index(self, major: ir.Value, stride: ir.Value, minor: ir.Value) -> ir.Value:
        """Returns major * stride + minor, where each may be a Python integer."""
        major, stride, minor = (I64(v) if isinstance(v, int) else v for v in (major, stride, minor))
        return self.add(self.mul(major, stride), minor)

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.select(self.icmp_signed("<", a, b), a, b)

    def greatest(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.select(self.icmp_signed(">", a, b), a, b)

    def splat(self, scalar: ir.Value) -> ir.Value:
        empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
        return self.shuffle_vector(self.insert_element(empty, scalar, I32(0)), empty, INTS(0))

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.intrinsic("llvm.fmuladd.v16f32", FLOATS, a, b, c)

    def prefetch(self, address: ir.Value, size: int) -> None:
        """Asks for `size` bytes to be in the L2 cache soon. No address is too wrong for that."""
        for line in range(0, size, 64):
            self.intrinsic("llvm.prefetch.p0", ir.VoidType(), self.at(address, I64(line), I8), I32(0), I32(2), I32(1))

    def stack(self, kind: ir.Type, count: int = 1) -> ir.Value:
        """Allocates room for `count` values on the stack. LLVM keeps single ones in registers."""
        with self.goto_block(self.function.entry_basic_block):
            room = self.alloca(kind, count if count > 1 else None)
            room.align = 64
            room.type = POINTER
        return room

    def variable(self, value: ir.Value) -> ir.Value:
        room = self.stack(value.type)
        self.store(value, room)
        return room

    def real(self, name: str) -> ir.Value:
        """Returns an argument that was passed as `float_bits`."""
        return self.bitcast(self.trunc(self.arguments[name], I32), F32)

    def exp(self, x: ir.Value) -> ir.Value:
        """Returns exp(x), as 2**n times a Taylor series. It is zero below -80, so that nothing becomes subnormal."""
        shifter = FLOATS(1.5 * 2**23)  # adding it rounds to an integer, which lands in the lowest bits
        shifted = self.fma(x, FLOATS(math.log2(math.e)), shifter)
        n = self.fsub(shifted, shifter)
        rest = self.fma(n, FLOATS(355 / 512 - math.log(2)), self.fma(n, FLOATS(-355 / 512), x))
        series = FLOATS(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = self.fma(series, rest, FLOATS(1 / math.factorial(power)))
        bits = self.add(self.bitcast(series, INTS), self.shl(self.bitcast(shifted, INTS), INTS(23)))
        result = self.select(self.fcmp_ordered(">", x, FLOATS(88.0)), FLOATS(math.inf), self.bitcast(bits, FLOATS))
        return self.select(self.fcmp_ordered("<", x, FLOATS(-80.0)), FLOATS(0.0), result)

    @contextmanager
    def repeat(self, condition: Callable[[], ir.Value]) -> Iterator[None]:
        test, body, done = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, done)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(done)

    @contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: ir.Value = 1) -> Iterator[ir.Value]:
        counter = self.variable(start)
        with self.repeat(lambda: self.icmp_signed("<", self.load(counter, typ=I64), stop)):
            yield (value := self.load(counter, typ=I64))
            self.store(self.add(value, I64(step) if isinstance(step, int) else step), counter)


class Kernel:
    """Holds machine code for what a `Builder` wrote."""

    def __init__(self, builder: Builder, isa: Isa) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = ",".join(f"+{feature}" for feature in _FEATURES[isa])
        machine = binding.Target.from_default_triple().create_target_machine(features=features, jit=True)
        module = binding.parse_assembly(str(builder.finish()))
        module.triple = machine.triple
        module.verify()
        passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))
        passes.getModulePassManager().run(module, passes)
        self._engine = binding.create_mcjit_compiler(module, machine)  # owns the code
        self._engine.finalize_object()
        self.address = self._engine.get_function_address("part")
        self._part = _PART(self.address)
        self._slots = ctypes.c_int64 * (len(builder.arguments) + 2)

    def __call__(self, *arguments: int) -> None:
        threads = torch.get_num_threads()
        launcher()(self.address, self._slots(0, threads, *arguments), threads, 0)

    def alone(self, *arguments: int) -> None:
        """Runs the kernel on the calling thread, from which it may launch others."""
        self._part(self._slots(0, 1, *arguments))


def on_each_thread(work: Callable[[], None]) -> None:
    """Runs `work` once on each thread of the calling thread's team."""
    threads = torch.get_num_threads()
    launcher()(_PART(lambda _: work()), None, threads, 0)


@functools.cache
def launcher() -> Any:
    """Returns the C function that runs a kernel on several threads.

    It takes the kernel, its slots, the threads and flags.
    """
    # A pool of our own would fight torch's OpenMP threads, which spin between operations.
    if openmp := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        return ctypes.cast(openmp, _LAUNCHER)
    pool = ThreadPoolExecutor()
    return _LAUNCHER(lambda part, slots, threads, _: list(pool.map(_PART(part), [slots] * threads)))
