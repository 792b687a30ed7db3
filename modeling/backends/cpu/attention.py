"""Flash attention over a prefix tree, in LLVM IR. Inference only.

The lanes of a vector are 16 queries that share a key head. Such a tile walks the tree in depth-first
order and jumps over each subtree that ends before it, so the cost follows the tree.
"""

import functools
import math

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from modeling.tree.attention import check_heads
from modeling.tree.batch import UNUSED, Batch
from quant.checks import float_rows, require
from quant.cpu.jit import F32, FLOATS, I32, I64, INTS, LANES, Builder, Isa, Kernel, float_bits, supported_isas

BLOCK = 64  # keys between two rescalings of the running sums
NO_WINDOW = 1 << 30


class _Attention(Builder):
    def __init__(self, isa: Isa, heads: int, kv_heads: int, dim: int) -> None:
        tensors = ["q", "k", "v", "out", "fresh", "slots", "ends", "positions"]
        super().__init__([*tensors, "q_stride", "k_stride", "v_stride", "queries", "window", "scale"])
        self.heads, self.group, self.dim = heads, heads // kv_heads, dim
        self.width = 8 if isa.startswith("avx512") else 4  # independent sums, to hide the latency of an FMA
        self.query, self.total = self.stack(FLOATS, dim), self.stack(FLOATS, dim)
        self.keys, self.scores = self.stack(I64, BLOCK), self.stack(FLOATS, BLOCK)
        self.tokens, self.oldest = self.stack(I32, LANES), self.stack(I32, LANES)
        self.rows = self.mul(self.arguments["queries"], I64(self.group))
        tiles = self.sdiv(self.add(self.rows, I64(LANES - 1)), I64(LANES))
        # Later tiles see more keys, so the parts take turns.
        with self.loop(self.part, self.mul(tiles, I64(kv_heads)), self.parts) as item:
            self.first_row = self.mul(self.sdiv(item, I64(kv_heads)), I64(LANES))
            self.kv_head = self.srem(item, I64(kv_heads))
            self.tile()

    def tree(self, array: str, index: ir.Value) -> ir.Value:
        return self.read(self.pointer(array), index, I64)

    def head_of(self, name: str, stride: ir.Value, token: ir.Value, head: ir.Value) -> ir.Value:
        return self.at(self.pointer(name), self.index(token, stride, self.mul(head, I64(self.dim))), F32)

    def key_row(self, name: str, index: ir.Value, ahead: int = 0) -> ir.Value:
        key = self.read(self.keys, index, I64)
        slot = self.tree("slots", self.least(self.add(key, I64(ahead)), self.last) if ahead else key)
        return self.head_of(name, self.arguments[f"{name}_stride"], slot, self.kv_head)

    def lane(self, lane: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Returns the lane's query and head. Spare lanes repeat the last one."""
        row = self.least(self.add(self.first_row, lane), self.sub(self.rows, I64(1)))
        return self.sdiv(row, I64(self.group)), self.index(self.kv_head, self.group, self.srem(row, I64(self.group)))

    def tile(self) -> None:
        with self.loop(I64(0), I64(LANES)) as lane:
            query, head = self.lane(lane)
            token, source = self.tree("fresh", query), self.head_of("q", self.arguments["q_stride"], query, head)
            self.write(self.trunc(token, I32), self.tokens, lane)
            oldest = self.sub(self.tree("positions", token), self.arguments["window"])
            self.write(self.trunc(oldest, I32), self.oldest, lane)
            with self.loop(I64(0), I64(self.dim)) as d:
                at = self.index(d, LANES, lane)
                self.write(self.fmul(self.read(source, d, F32), self.real("scale")), self.query, at)
                self.write(F32(0.0), self.total, at)

        first, self.last = (self.sext(self.read(self.tokens, I64(lane), I32), I64) for lane in (0, LANES - 1))
        key, top, weight = self.variable(I64(0)), self.variable(FLOATS(-1e30)), self.variable(FLOATS(0.0))

        def keys_left() -> ir.Value:
            return self.icmp_signed("<=", self.load(key, typ=I64), self.last)

        with self.repeat(keys_left):
            count = self.variable(I64(0))
            with self.repeat(
                lambda: self.and_(keys_left(), self.icmp_signed("<", self.load(count, typ=I64), I64(BLOCK)))
            ):
                at, found = self.load(key, typ=I64), self.load(count, typ=I64)
                end, taken = self.tree("ends", at), self.icmp_signed("!=", self.tree("slots", at), I64(UNUSED))
                wanted = self.and_(self.icmp_signed(">", end, first), taken)
                self.write(at, self.keys, found)
                self.store(self.add(found, self.zext(wanted, I64)), count)
                self.store(self.select(wanted, self.add(at, I64(1)), end), key)
            found = self.load(count, typ=I64)
            self.score(found)
            self.mix(found, self.soften(found, top, weight))

        with self.loop(I64(0), I64(self.dim)) as d:
            self.write(self.fdiv(self.read(self.total, d, FLOATS), self.load(weight, typ=FLOATS)), self.total, d)
        with self.loop(I64(0), I64(LANES)) as lane:
            target = self.head_of("out", self.heads * self.dim, *self.lane(lane))
            with self.loop(I64(0), I64(self.dim)) as d:
                self.write(self.read(self.total, self.index(d, LANES, lane), F32), target, d)

    def accumulate(self, total: ir.Value, vector: ir.Value, row: ir.Value, index: ir.Value) -> None:
        self.store(self.fma(vector, self.splat(self.read(row, index, F32)), self.load(total, typ=FLOATS)), total)

    def score(self, count: ir.Value) -> None:
        with self.loop(I64(0), count, self.width) as start:
            places = [self.add(start, I64(offset)) for offset in range(self.width)]
            indices = [self.least(place, self.sub(count, I64(1))) for place in places]
            rows = [self.key_row("k", index) for index in indices]
            for index in indices:  # the hardware does not foresee rows that lie scattered over the slots
                self.prefetch(self.key_row("k", index, ahead=2 * self.width), 4 * self.dim)
                self.prefetch(self.key_row("v", index), 4 * self.dim)
            sums = [self.variable(FLOATS(0.0)) for _ in places]
            with self.loop(I64(0), I64(self.dim)) as d:
                query = self.read(self.query, d, FLOATS)
                for total, row in zip(sums, rows, strict=True):
                    self.accumulate(total, query, row, d)
            for place, total in zip(places, sums, strict=True):
                self.write(self.load(total, typ=FLOATS), self.scores, place)

    def soften(self, count: ir.Value, top: ir.Value, weight: ir.Value) -> ir.Value:
        """Masks the scores and turns them into shares. Returns the factor for all that was summed before."""
        tokens, oldest = (self.read(room, I64(0), INTS) for room in (self.tokens, self.oldest))
        old_top = self.load(top, typ=FLOATS)
        with self.loop(I64(0), count) as index:
            key = self.read(self.keys, index, I64)
            at, end, position = (
                self.splat(self.trunc(x, I32)) for x in (key, self.tree("ends", key), self.tree("positions", key))
            )
            visible = self.and_(self.icmp_signed("<=", at, tokens), self.icmp_signed("<", tokens, end))
            visible = self.and_(visible, self.icmp_signed(">", position, oldest))
            score = self.select(visible, self.read(self.scores, index, FLOATS), FLOATS(-math.inf))
            self.write(score, self.scores, index)
            best = self.load(top, typ=FLOATS)
            self.store(self.select(self.fcmp_ordered(">", score, best), score, best), top)
        new_top = self.load(top, typ=FLOATS)
        decay = self.exp(self.fsub(old_top, new_top))
        self.store(self.fmul(self.load(weight, typ=FLOATS), decay), weight)
        with self.loop(I64(0), count) as index:
            share = self.exp(self.fsub(self.read(self.scores, index, FLOATS), new_top))
            self.write(share, self.scores, index)
            self.store(self.fadd(self.load(weight, typ=FLOATS), share), weight)
        return decay

    def mix(self, count: ir.Value, decay: ir.Value) -> None:
        with self.loop(I64(0), I64(self.dim), self.width) as start:
            dims = [self.add(start, I64(offset)) for offset in range(self.width)]
            sums = [self.variable(self.fmul(self.read(self.total, d, FLOATS), decay)) for d in dims]
            with self.loop(I64(0), count) as index:
                share, row = self.read(self.scores, index, FLOATS), self.key_row("v", index)
                for total, d in zip(sums, dims, strict=True):
                    self.accumulate(total, share, row, d)
            for total, d in zip(sums, dims, strict=True):
                self.write(self.load(total, typ=FLOATS), self.total, d)


@functools.cache
def compiled(isa: Isa, heads: int, kv_heads: int, dim: int) -> Kernel:
    return Kernel(_Attention(isa, heads, kv_heads, dim), isa)


class CpuAttention:
    """Launches the attention kernel. It takes FP32 heads whose size is a multiple of 8."""

    def __init__(self, batch: Batch, isa: Isa | None = None) -> None:
        self._isa, self._sizes = isa or supported_isas()[0], (len(batch), batch.slot_count)
        arrays = batch.fresh, batch.layout.slots, batch.layout.ends, batch.layout.positions
        self._arrays = [np.ascontiguousarray(array, np.int64) for array in arrays]
        self._layout = [array.ctypes.data for array in self._arrays]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        queries, heads, dim = q.shape
        check_heads(q, k, v, *self._sizes)
        require(dim % 8 == 0 and (window or 0) >= 0, "a head's size must be a multiple of 8, and a window positive")
        q, k, v = (float_rows("a head", x, *x.shape) for x in (q, k, v))
        out = torch.empty(queries, heads, dim, dtype=torch.float32)
        addresses = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), *self._layout
        sizes = q.stride(0), k.stride(0), v.stride(0), queries, min(window or NO_WINDOW, NO_WINDOW)
        compiled(self._isa, heads, k.shape[1], dim)(*addresses, *sizes, float_bits(scale))
        return out
