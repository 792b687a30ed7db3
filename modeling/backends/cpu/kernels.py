"""RMS norm, rotary embedding, SwiGLU and copies in LLVM IR, over FP32 rows of a multiple of 16 values."""

import functools

from llvmlite import ir

from quant.cpu.jit import F32, FLOATS, I32, I64, INTS, LANES, Builder, Kernel, supported_isas

HALF, SHORTS = ir.VectorType(F32, LANES // 2), ir.VectorType(ir.IntType(16), LANES)


class Rows(Builder):
    """Builds a kernel in which each thread takes an equal run of the rows.

    The arguments are `names`, then the rows and their width.
    """

    names: tuple[str, ...]

    def __init__(self) -> None:
        super().__init__([*self.names, "rows", "width"])
        self.width = self.arguments["width"]
        ends = (self.mul(self.arguments["rows"], self.add(self.part, I64(i))) for i in (0, 1))
        with self.loop(*(self.sdiv(end, self.parts) for end in ends)) as self.row:
            self.body()

    def body(self) -> None:
        raise NotImplementedError

    def start(self, name: str) -> ir.Value:
        """Returns the address of this row. A tensor with gaps between its rows has a stride among the arguments."""
        return self.at(self.pointer(name), self.mul(self.row, self.arguments.get(f"{name}_stride", self.width)), F32)

    def get(self, name: str, at: ir.Value) -> ir.Value:
        return self.read(self.start(name), at, FLOATS)

    def vectors(self) -> ir.Value:
        return self.loop(I64(0), self.sdiv(self.width, I64(LANES)))


class Norm(Rows):
    names: tuple[str, ...] = "x", "gain", "out", "eps"

    def body(self) -> None:
        factor = self.factor()
        with self.vectors() as at:
            self.write(self.gained(self.fmul(self.get("x", at), factor), at), self.start("out"), at)

    def gained(self, value: ir.Value, at: ir.Value) -> ir.Value:
        return self.fmul(value, self.read(self.pointer("gain"), at, FLOATS))

    def factor(self) -> ir.Value:
        square = self.fadd(self.mean_with_x(lambda at: self.get("x", at)), self.real("eps"))
        return self.splat(self.fdiv(F32(1.0), self.intrinsic("llvm.sqrt.f32", F32, square)))

    def mean_with_x(self, other: ir.Value) -> ir.Value:
        total = self.variable(FLOATS(0.0))
        with self.vectors() as at:
            self.store(self.fma(self.get("x", at), other(at), self.load(total, typ=FLOATS)), total)
        lanes = [self.extract_element(self.load(total, typ=FLOATS), I32(lane)) for lane in range(LANES)]
        return self.fdiv(functools.reduce(self.fadd, lanes), self.sitofp(self.width, F32))


class NormGradient(Norm):
    names = "x", "gain", "grad", "out", "eps"

    def body(self) -> None:
        factor = self.factor()
        mean = self.splat(self.mean_with_x(lambda at: self.gained(self.get("grad", at), at)))
        along_x = self.fneg(self.fmul(self.fmul(mean, factor), factor))
        with self.vectors() as at:
            value = self.fma(self.get("x", at), along_x, self.gained(self.get("grad", at), at))
            self.write(self.fmul(value, factor), self.start("out"), at)


class Rotate(Rows):
    """Applies the rotary embedding. A row is a token, and the width is that of one head."""

    names = "x", "cos", "sin", "out", "x_stride", "out_stride", "heads"

    def body(self) -> None:
        half = self.sdiv(self.width, I64(LANES))
        with self.vectors() as at:
            cos, sin = (self.read(self.start(name), at, HALF) for name in ("cos", "sin"))
            with self.loop(I64(0), self.arguments["heads"]) as head:
                places = [self.index(self.index(head, 2, side), half, at) for side in (0, 1)]
                a, b = (self.read(self.start("x"), place, HALF) for place in places)
                self.write(self.fsub(self.fmul(a, cos), self.fmul(b, sin)), self.start("out"), places[0])
                self.write(self.fadd(self.fmul(b, cos), self.fmul(a, sin)), self.start("out"), places[1])


class Swiglu(Rows):
    names: tuple[str, ...] = "gate", "up", "out", "gate_stride", "up_stride"

    def body(self) -> None:
        with self.vectors() as at:
            gate = self.get("gate", at)
            self.emit(
                at, gate, self.get("up", at), self.fdiv(FLOATS(1.0), self.fadd(FLOATS(1.0), self.exp(self.fneg(gate))))
            )

    def emit(self, at: ir.Value, gate: ir.Value, up: ir.Value, sigmoid: ir.Value) -> None:
        self.write(self.fmul(self.fmul(gate, sigmoid), up), self.start("out"), at)


class SwigluGradient(Swiglu):
    names = "gate", "up", "grad", "to_gate", "to_up", "gate_stride", "up_stride"

    def emit(self, at: ir.Value, gate: ir.Value, up: ir.Value, sigmoid: ir.Value) -> None:
        grad = self.fmul(self.get("grad", at), sigmoid)
        slope = self.fma(gate, self.fsub(FLOATS(1.0), sigmoid), FLOATS(1.0))
        self.write(self.fmul(self.fmul(grad, up), slope), self.start("to_gate"), at)
        self.write(self.fmul(grad, gate), self.start("to_up"), at)


class Add(Rows):
    names = "x", "total", "x_stride"

    def body(self) -> None:
        with self.vectors() as at:
            self.write(self.fadd(self.get("total", at), self.get("x", at)), self.start("total"), at)


class Scatter(Rows):
    names = "x", "out", "targets", "x_stride"

    def body(self) -> None:
        target = self.at(
            self.pointer("out"), self.mul(self.read(self.pointer("targets"), self.row, I64), self.width), F32
        )
        with self.vectors() as at:
            self.write(self.get("x", at), target, at)


class Narrow(Rows):
    """Rounds to the nearest BF16 value, with ties to even."""

    names = "x", "out"

    def body(self) -> None:
        out = self.at(self.pointer("out"), self.mul(self.row, self.width), SHORTS.element)
        with self.vectors() as at:
            bits = self.bitcast(self.get("x", at), INTS)
            rounded = self.add(self.add(bits, INTS(0x7FFF)), self.and_(self.lshr(bits, INTS(16)), INTS(1)))
            self.write(self.trunc(self.lshr(rounded, INTS(16)), SHORTS), out, at)


@functools.cache
def compiled(builder: type[Rows]) -> Kernel:
    return Kernel(builder(), supported_isas()[0])
