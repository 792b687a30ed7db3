"""Triton kernels for the weights of `packing.py`. Without ASSEMBLY they run on ROCm and in the interpreter too."""

import triton
import triton.language as tl

from quant.gpu import packing

RUN, TILE_ROWS = tl.constexpr(packing.RUN), tl.constexpr(packing.TILE_ROWS)


@triton.jit
def _from_bf16_bits(bits):
    return (bits << 16).to(tl.float32, bitcast=True)


@triton.jit
def _planes(words, ASSEMBLY: tl.constexpr):
    """Returns four tensors, each a code's value / 2**126."""
    if ASSEMBLY:  # two words at a time: eleven integer operations for eight weights
        a, b, c, d = tl.inline_asm_elementwise(
            """{ .reg .b32 t, u;
            and.b32 $0, $4, 0x81C081C0;
            shl.b32 t, $4, 3; and.b32 $1, t, 0x81C081C0;
            shl.b32 t, $4, 6; and.b32 $2, t, 0x81C081C0;
            shl.b32 t, $4, 1; and.b32 u, t, 0x80008000;
            shr.b32 t, $4, 5; lop3.b32 u, t, 0x01000100, u, 0xEA;
            shr.b32 t, $4, 4; lop3.b32 $3, t, 0x00C000C0, u, 0xEA; }""",
            "=&r,=&r,=&r,=&r,r", [words], dtype=(tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            is_pure=True, pack=2,
        )  # fmt: skip
    else:
        bits = words.to(tl.uint16, bitcast=True).to(tl.uint32)
        a = _from_bf16_bits(bits & 0x81C0)
        b = _from_bf16_bits(bits << 3 & 0x81C0)
        c = _from_bf16_bits(bits << 6 & 0x81C0)
        d = _from_bf16_bits(bits << 1 & 0x8000 | bits >> 5 & 0x0100 | bits >> 4 & 0x00C0)
    return a, b, c, d


@triton.jit
def _scaled(values, scales, PLANE: tl.constexpr, BLOCK_N: tl.constexpr, ASSEMBLY: tl.constexpr):
    """Multiplies by each weight's scale * 2**118. The result, value * scale / 256, is exact in BF16."""
    bits = ((scales >> 8 * PLANE & 0xFF) << 4) + (236 << 7)
    scale = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True) if ASSEMBLY else _from_bf16_bits(bits)
    return values * tl.reshape(tl.broadcast_to(scale[:, :, None], (BLOCK_N, RUN // 16, 16)), (BLOCK_N, RUN))


@triton.jit
def _weights(words, scales, n, step, steps, BLOCK_N: tl.constexpr, ASSEMBLY: tl.constexpr):
    """Returns the four runs of columns of one tile, for the rows `n`."""
    row = ((n // TILE_ROWS * steps + step) * TILE_ROWS + n % TILE_ROWS)[:, None]
    a, b, c, d = _planes(tl.load(words + row * RUN + tl.arange(0, RUN)[None, :]), ASSEMBLY)
    s = tl.load(scales + row * (RUN // 16) + tl.arange(0, RUN // 16)[None, :])
    return (
        _scaled(a, s, 0, BLOCK_N, ASSEMBLY),
        _scaled(b, s, 1, BLOCK_N, ASSEMBLY),
        _scaled(c, s, 2, BLOCK_N, ASSEMBLY),
        _scaled(d, s, 3, BLOCK_N, ASSEMBLY),
    )


@triton.jit
def expand_kernel(words, scales, row_scale, out, N, K, BLOCK_N: tl.constexpr, ASSEMBLY: tl.constexpr):
    """Writes value * scale * row_scale to out [N, K]."""
    n, step = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(0)
    runs = _weights(words, scales, n, step, tl.num_programs(0), BLOCK_N, ASSEMBLY)
    factor = 256 * tl.load(row_scale + n, n < N, 0.0)[:, None]
    for plane in tl.static_range(4):
        column = (4 * step + plane) * RUN + tl.arange(0, RUN)[None, :]
        dense = (runs[plane].to(tl.float32) * factor).to(out.dtype.element_ty)
        tl.store(out + n[:, None].to(tl.int64) * K + column, dense, (n < N)[:, None] & (column < K))


@triton.jit(do_not_specialize=["M", "splits"])
def matmul_kernel(
    x, words, scales, row_scale, bias, out, partial, arrived, M, N, K, splits,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WHOLE_TILES: tl.constexpr, ASSEMBLY: tl.constexpr,
):  # fmt: skip
    """Writes x @ W.T + bias to out [M, N]. Splitting K keeps a GPU full when N is small."""
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split, steps, j = tl.program_id(2), tl.cdiv(K, 4 * RUN), tl.arange(0, RUN)[:, None]
    share = tl.cdiv(steps, splits)
    x += tl.minimum(m, M - 1)[None, :] * K + j
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)  # weights on the left, where Hopper takes them from registers
    for step in range(split * share, tl.minimum(steps, (split + 1) * share)):
        runs = _weights(words, scales, n, step, steps, BLOCK_N, ASSEMBLY)
        for plane in tl.static_range(4):
            first = (4 * step + plane) * RUN
            inputs = tl.load(x + first) if WHOLE_TILES else tl.load(x + first, first + j < K, 0.0)
            total = tl.dot(runs[plane].to(inputs.dtype), inputs, total, input_precision="ieee")
    total *= 256 * tl.load(row_scale + n, n < N, 0.0)[:, None]
    if bias is not None:
        total += tl.load(bias + n, n < tl.where(split == 0, N, 0), 0.0).to(tl.float32)[:, None]
    where, live = m[None, :] * N + n[:, None], (m < M)[None, :] & (n < N)[:, None]
    if splits == 1:
        tl.store(out + where, total.to(out.dtype.element_ty), live)
    else:  # the last program of a tile to finish adds the parts, in a fixed order
        tl.store(partial + split * M * N + where, total, live)
        tl.debug_barrier()
        count = arrived + tl.program_id(1)  # only a matmul whose rows fit one block is split
        if tl.atomic_add(count, 1, sem="acq_rel") == splits - 1:
            whole = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for part in range(splits):
                whole += tl.load(partial + part * M * N + where, live, 0.0, cache_modifier=".cg")
            tl.store(out + where, whole.to(out.dtype.element_ty), live)
            tl.store(count, 0)


@triton.jit
def to_fp8_kernel(x, out, scales, K, BLOCK: tl.constexpr):
    """Scales one row so that its largest value is E4M3's largest, and writes the row and its scale."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * K + column, column < K, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / 448
    tl.store(out + row * K + column, (values / scale).to(out.dtype.element_ty), column < K)
    tl.store(scales + row, scale)
