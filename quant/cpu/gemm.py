"""out = x @ W.T for FP4 or BF16 weights, written in LLVM IR.

W is stored in strips of 16 rows, so that one vector holds the same column of 16 rows:

    FP4   words int32 [N/16, K/8, 16], eight codes each; scales uint8 [N/16, K/16, 16]
    BF16  words int32 [N/16, K/2, 16], two weights each

A few strips form a panel, which meets up to six rows of x at a time in registers. For few rows
the weights are decoded on the way into the registers. For many, a panel is expanded once into
the thread's cache. Both add in the same order, so a row's result does not depend on its batch.

With `pairs`, x is BF16 and one instruction multiplies two columns. A code times its E4M3 scale is
exact in BF16, and the global scale is applied to the FP32 sum, so the weights lose nothing.
"""

import functools
from collections.abc import Callable

from llvmlite import ir

from quant.cpu.jit import BYTES, F32, FLOATS, I8, I32, I64, INTS, LANES, Builder, Isa, Kernel, float_bits
from quant.nvfp4 import BLOCK, VALUES

TILE_ROWS = 6
FUSED_ROWS = 3  # decoding needs registers too: above this, sums would spill
CHUNK_BLOCKS = 96  # an expanded panel of this many blocks (384 KiB at most) stays in the L2 cache
HALF = ir.VectorType(I32, LANES // 2)  # an AVX2 register

Operands = Callable[
    [ir.Value, ir.Value], list[Callable[[], ir.Value]]
]  # (strip in the panel, block) -> a vector a step


def panel_strips(isa: Isa) -> int:
    """Returns as many strips as leave room for the sums of a tile in the vector registers."""
    return 4 if isa.startswith("avx512") else 1


class _Bf16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bf16)

    def __hash__(self) -> int:
        return hash(_Bf16)


class _Gemm(Builder):
    def __init__(self, isa: Isa, fp4: bool, pairs: bool) -> None:
        super().__init__(["x", "words", "scales", "row_scale", "bias", "out", "rows", "strips", "blocks"])
        self.isa, self.fp4, self.pairs = isa, fp4, pairs
        self.width = panel_strips(isa)
        self.steps = BLOCK // 2 if pairs else BLOCK  # multiplications for a block, and 32-bit words of x
        self.rows, self.strips, self.blocks = (self.arguments[name] for name in ("rows", "strips", "blocks"))
        self.cache = self.stack(FLOATS, CHUNK_BLOCKS * self.steps * self.width)

        # Each part takes an equal run of (panel, tile) pairs, so few panels still divide evenly.
        tiles = self.sdiv(self.add(self.rows, I64(TILE_ROWS - 1)), I64(TILE_ROWS))
        work = self.mul(tiles, self.sdiv(self.strips, I64(self.width)))
        first, last = (self.sdiv(self.mul(work, self.add(self.part, I64(i))), self.parts) for i in (0, 1))
        with self.loop(self.sdiv(first, tiles), self.sdiv(self.add(last, self.sub(tiles, I64(1))), tiles)) as p:
            start, stop = (self.mul(self.sub(end, self.mul(p, tiles)), I64(TILE_ROWS)) for end in (first, last))
            self.panel(self.mul(p, I64(self.width)), self.greatest(start, I64(0)), self.least(stop, self.rows))

    def panel(self, strip: ir.Value, first_row: ir.Value, last_row: ir.Value) -> None:
        with self.loop(I64(0), self.blocks, CHUNK_BLOCKS) as start:
            chunk = start, self.least(self.add(start, I64(CHUNK_BLOCKS)), self.blocks)

            def stored(offset: int, block: ir.Value) -> list[Callable[[], ir.Value]]:
                decode = self.decode_fp4 if self.fp4 else self.decode_bf16
                place = self.index(self.add(strip, I64(offset)), self.blocks, block)
                if self.fp4:  # a strip is too short for the hardware to find, so ask for the next panel's
                    ahead = self.index(self.blocks, self.width, place)
                    self.prefetch(self.at(self.pointer("words"), self.mul(ahead, I64(2)), INTS), 128)
                    self.prefetch(self.at(self.pointer("scales"), ahead, BYTES), 16)
                return decode(place)

            def slot(offset: int, block: ir.Value, step: int) -> ir.Value:
                return self.index(self.index(self.sub(block, start), self.steps, step), self.width, offset)

            def cached(offset: int, block: ir.Value) -> list[Callable[[], ir.Value]]:
                slots = [slot(offset, block, step) for step in range(self.steps)]
                return [functools.partial(self.read, self.cache, at, FLOATS) for at in slots]

            if self.pairs and not self.fp4:  # already what the instruction reads
                self.tiles(stored, strip, chunk, first_row, last_row, TILE_ROWS)
            else:
                with self.if_else(self.icmp_signed("<=", self.rows, I64(FUSED_ROWS))) as (few, many):
                    with few:
                        self.tiles(stored, strip, chunk, first_row, last_row, FUSED_ROWS)
                    with many:
                        with self.loop(*chunk) as block:
                            for offset in range(self.width):
                                for step, operand in enumerate(stored(offset, block)):
                                    self.write(operand(), self.cache, slot(offset, block, step))
                        self.tiles(cached, strip, chunk, first_row, last_row, TILE_ROWS)

    def tiles(
        self, operands: Operands, strip: ir.Value, chunk: ir.Value, first: ir.Value, last: ir.Value, most: int
    ) -> None:
        """Makes them equally high, since a tile of one or two rows has too few sums to keep the multipliers busy."""
        count = self.greatest(self.sub(last, first), I64(1))
        tiles = self.sdiv(self.add(count, I64(most - 1)), I64(most))
        usual = self.sdiv(self.add(count, self.sub(tiles, I64(1))), tiles)
        with self.loop(first, last, usual) as row:
            height = self.least(self.sub(last, row), usual)
            for rows in range(1, most + 1):
                with self.if_then(self.icmp_signed("==", height, I64(rows))):
                    self.tile(operands, strip, chunk, [self.add(row, I64(i)) for i in range(rows)])

    def tile(self, operands: Operands, strip: ir.Value, chunk: ir.Value, rows: list[ir.Value]) -> None:
        sums = [[self.variable(FLOATS(0.0)) for _ in range(self.width)] for _ in rows]
        with self.loop(*chunk) as block:
            strips = [operands(offset, block) for offset in range(self.width)]
            for step in range(self.steps):
                weights = [steps[step]() for steps in strips]
                for row, row_sums in zip(rows, sums, strict=True):
                    at = self.index(self.index(row, self.blocks, block), self.steps, step)
                    x = self.splat(self.read(self.pointer("x"), at, F32))
                    for weight, total in zip(weights, row_sums, strict=True):
                        self.store(self.multiply_add(x, weight, self.load(total, typ=FLOATS)), total)
        is_first = self.icmp_signed("==", chunk[0], I64(0))
        for offset in range(self.width):
            column = self.add(strip, I64(offset))
            scale = self.read(self.pointer("row_scale"), column, FLOATS)
            for row, row_sums in zip(rows, sums, strict=True):
                out = self.at(self.pointer("out"), self.index(row, self.strips, column), FLOATS)
                before = self.select(is_first, self.at(self.pointer("bias"), column, FLOATS), out)
                total = self.load(row_sums[offset], typ=FLOATS)
                self.write(self.fma(total, scale, self.read(before, I64(0), FLOATS)), out, I64(0))

    def multiply_add(self, x: ir.Value, weight: ir.Value, total: ir.Value) -> ir.Value:
        if not self.pairs:
            return self.fma(x, weight, total)
        x, weight = (self.bitcast(v, ir.VectorType(_Bf16(), 2 * LANES)) for v in (x, weight))
        return self.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, x, weight)

    def decode_bf16(self, block: ir.Value) -> list[Callable[[], ir.Value]]:
        def operand(step: int) -> ir.Value:
            at = self.index(block, BLOCK // 2, step if self.pairs else step // 2)
            word = self.read(self.pointer("words"), at, INTS)
            if not self.pairs:
                word = self.and_(word, INTS(-65536)) if step % 2 else self.shl(word, INTS(16))
            return self.bitcast(word, FLOATS)

        return [functools.partial(operand, step) for step in range(self.steps)]

    def decode_fp4(self, block: ir.Value) -> list[Callable[[], ir.Value]]:
        if self.isa == "avx2":
            return self.decode_fp4_by_bytes(block)
        scale = self.e4m3(self.zext(self.read(self.pointer("scales"), block, BYTES), INTS))

        def weight(column: int) -> ir.Value:
            word = self.read(self.pointer("words"), self.index(block, 2, column // 8), INTS)
            return self.fmul(self.e2m1(self.lshr(word, INTS(column % 8 * 4))), scale)

        def pair(step: int) -> ir.Value:
            even, odd = (self.bitcast(weight(2 * step + i), INTS) for i in (0, 1))
            return self.bitcast(self.or_(self.lshr(even, INTS(16)), odd), FLOATS)  # low halves are zero

        return [functools.partial(pair if self.pairs else weight, step) for step in range(self.steps)]

    def decode_fp4_by_bytes(self, block: ir.Value) -> list[Callable[[], ir.Value]]:
        """Decodes a block.

        AVX2 has no table of sixteen floats, but one of sixteen bytes, which looks up four columns at once.
        """
        shorts, half_bytes = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(I8, 32)
        # Moved into an FP16, the bits of an E4M3 mean its value / 2**8.
        bits = self.and_(
            self.shl(self.sext(self.read(self.pointer("scales"), block, BYTES), shorts), shorts(7)), shorts(-0x4080)
        )
        scale = self.fpext(self.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        scale = self.fmul(scale, FLOATS(2.0 ** (8 - 1 - 24)))  # the table is doubled, and its byte goes to the top

        def shuffle(table: ir.Value, indices: ir.Value) -> ir.Value:
            return self.intrinsic("llvm.x86.avx2.pshuf.b", half_bytes, table, indices)

        @functools.cache
        def doubled(word: int, nibble: int) -> list[ir.Value]:
            codes = self.read(self.pointer("words"), self.index(block, 2, word), INTS)
            codes = self.and_(self.lshr(codes, INTS(4 * nibble)), INTS(0x0F0F0F0F))
            halves = (self.shuffle_vector(codes, codes, HALF(list(range(i, i + 8)))) for i in (0, 8))
            table = half_bytes([int(2 * value) for value in VALUES] * 2)
            return [shuffle(table, self.bitcast(half, half_bytes)) for half in halves]

        def weight(column: int) -> ir.Value:
            to_top = half_bytes([at % 16 - 3 + column % 8 // 2 if at % 4 == 3 else -1 for at in range(32)])
            low, high = (self.bitcast(shuffle(half, to_top), HALF) for half in doubled(column // 8, column % 2))
            return self.fmul(self.sitofp(self.shuffle_vector(low, high, INTS(list(range(LANES)))), FLOATS), scale)

        return [functools.partial(weight, step) for step in range(self.steps)]

    def e4m3(self, byte: ir.Value) -> ir.Value:
        size = self.and_(byte, INTS(0x7F))
        normal = self.add(self.shl(size, INTS(20)), INTS(120 << 23))
        subnormal = self.bitcast(self.fmul(self.sitofp(size, FLOATS), FLOATS(2.0**-9)), INTS)
        bits = self.select(self.icmp_signed("<", size, INTS(8)), subnormal, normal)
        return self.bitcast(self.or_(bits, self.shl(self.and_(byte, INTS(0x80)), INTS(24))), FLOATS)

    def e2m1(self, codes: ir.Value) -> ir.Value:
        """Returns the value of the lowest four bits of each lane."""
        if self.isa.startswith("avx512"):
            return self.intrinsic("llvm.x86.avx512.permvar.sf.512", FLOATS, FLOATS(list(VALUES)), codes)
        size = self.and_(codes, INTS(7))
        normal = self.add(self.shl(size, INTS(22)), INTS(126 << 23))
        small = self.and_(self.neg(size), INTS(float_bits(0.5)))
        bits = self.select(self.icmp_signed("<", size, INTS(2)), small, normal)
        return self.bitcast(self.or_(bits, self.shl(self.and_(codes, INTS(8)), INTS(28))), FLOATS)


@functools.cache
def gemm(isa: Isa, fp4: bool, pairs: bool) -> Kernel:
    """Takes the addresses of x, words, scales, row_scale, bias and out, then M, N/16 and K/16."""
    return Kernel(_Gemm(isa, fp4, pairs), isa)
