"""Triton kernels for NVFP4 weights. They decode with integer operations only, so they run on ROCm too."""

import triton
import triton.language as tl


@triton.jit
def _load_weights(packed, scales, rows, start, N, K, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """value(code) * scale for `rows` and the columns from `start`: FP32 [BLOCK_N, BLOCK_K], 0 outside."""
    inside = (rows < N)[:, None]
    rows = rows[:, None].to(tl.int64)
    pairs = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
    blocks = start // 16 + tl.arange(0, BLOCK_K // 16)[None, :]
    byte = tl.load(packed + rows * (K // 2) + pairs, inside & (pairs < K // 2), 0).to(tl.uint16)
    scale = tl.load(scales + rows * (K // 16) + blocks, inside & (blocks < K // 16), 0).to(tl.uint16)
    # Moved into an FP16, the bits of an E2M1 mean its value / 2**14, and those of an E4M3 its value / 2**8.
    code = tl.interleave(byte, byte >> 4)
    value = ((code & 7) << 9 | (code & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
    factor = ((scale & 0x7F) << 7 | (scale & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    value = tl.reshape(value.to(tl.float32), (BLOCK_N, BLOCK_K // 16, 16))
    return tl.reshape(value * (factor.to(tl.float32) * 4194304.0)[:, :, None], (BLOCK_N, BLOCK_K))


@triton.jit
def expand_kernel(packed, scales, row_scale, out, N, K, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """out [N, K] = the dense weights."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_K
    columns = start + tl.arange(0, BLOCK_K)[None, :]
    weights = _load_weights(packed, scales, rows, start, N, K, BLOCK_N, BLOCK_K)
    weights *= tl.load(row_scale + rows, rows < N, 0.0)[:, None]
    inside = (rows < N)[:, None] & (columns < K)
    tl.store(out + rows[:, None].to(tl.int64) * K + columns, weights.to(out.dtype.element_ty), inside)


@triton.jit
def fused_kernel(
    x, packed, scales, row_scale, out, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """out [splits, M, N] = partial sums of x @ W.T. Splitting K keeps the GPU full when N is small."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    tokens = tl.arange(0, BLOCK_M)[None, :]
    # The weights are the left operand: tensor cores want at least 64 rows there, and only 16 columns.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(split * BLOCK_K, K, tl.num_programs(1) * BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[:, None]
        inputs = tl.load(x + tokens * K + columns, (tokens < M) & (columns < K), 0.0)
        weights = _load_weights(packed, scales, rows, start, N, K, BLOCK_N, BLOCK_K)
        total = tl.dot(weights.to(inputs.dtype), inputs, total)
    total *= tl.load(row_scale + rows, rows < N, 0.0)[:, None]
    tl.store(out + (split * M + tokens) * N + rows[:, None], total, (tokens < M) & (rows < N)[:, None])
