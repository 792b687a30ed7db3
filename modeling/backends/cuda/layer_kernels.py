"""What lies between a decoder's matmuls, in one launch each. All of it is computed in FP32."""

import triton
import triton.language as tl


@triton.jit
def _normed(x, gain, column, eps, WIDTH: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(gain + column, column < WIDTH, 0.0)


@triton.jit
def add_norm_kernel(residual, delta, delta_gain, gain, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(residual + at, inside, 0.0)
    if delta is not None:
        added = tl.load(delta + at, inside, 0.0).to(tl.float32)
        if delta_gain is not None:
            added = _normed(added, delta_gain, column, eps, WIDTH)
        x = (x.to(tl.float32) + added).to(residual.dtype.element_ty)
        tl.store(residual + at, x, inside)
    tl.store(out + at, _normed(x.to(tl.float32), gain, column, eps, WIDTH).to(out.dtype.element_ty), inside)


@triton.jit
def gated_kernel(gates, ups, out, gate_stride, up_stride, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, column < WIDTH, 0.0).to(tl.float32)
    # GELU's tanh form is a sigmoid too: (1 + tanh(z)) / 2 = sigmoid(2 * z).
    opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + column, (gate * tl.sigmoid(opening) * up).to(out.dtype.element_ty), column < WIDTH)


@triton.jit
def _move_heads(
    source, target, cos, sin, gain, eps, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, HALF: tl.constexpr
):
    """Copies one token's heads. It norms them if there is a gain, and rotates them if there are angles."""
    head, half = tl.arange(0, ROWS)[:, None], tl.arange(0, HALF)[None, :]
    at, narrow = head * DIM + half, half < DIM // 2
    inside = (head < HEADS) & narrow
    a = tl.load(source + at, inside, 0.0).to(tl.float32)
    b = tl.load(source + at + DIM // 2, inside, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / DIM + eps)
        a *= scale * tl.load(gain + half, narrow, 0.0)
        b *= scale * tl.load(gain + half + DIM // 2, narrow, 0.0)
    if cos is not None:
        c, s = tl.load(cos + half, narrow, 0.0).to(tl.float32), tl.load(sin + half, narrow, 0.0).to(tl.float32)
        a, b = a * c - b * s, b * c + a * s
    tl.store(target + at, a.to(target.dtype.element_ty), inside)
    tl.store(target + at + DIM // 2, b.to(target.dtype.element_ty), inside)


@triton.jit
def rotate_store_kernel(
    q, k, v, out, keys, values, targets, cos, sin, q_gain, k_gain, q_stride, k_stride, v_stride, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, KV_ROWS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(targets + token).to(tl.int64) * KV_HEADS * DIM
    cos, sin = cos + token * DIM, sin + token * DIM
    _move_heads(q + token * q_stride, out + token * HEADS * DIM, cos, sin, q_gain, eps, HEADS, DIM, ROWS, HALF)
    _move_heads(k + token * k_stride, keys + slot, cos, sin, k_gain, eps, KV_HEADS, DIM, KV_ROWS, HALF)
    _move_heads(v + token * v_stride, values + slot, None, None, None, eps, KV_HEADS, DIM, KV_ROWS, HALF)
