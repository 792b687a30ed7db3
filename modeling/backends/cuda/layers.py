"""Launches the kernels that lie between a decoder's matmuls."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from modeling.backends.cuda.layer_kernels import add_norm_kernel, gated_kernel, rotate_store_kernel
from quant.checks import check, dense_rows, require

GATED_BLOCK = 1024

Gains = tuple[Tensor | None, Tensor | None]  # FP32


def _check(like: Tensor, shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    """Refuses a tensor of another shape or device, or with gaps. Triton compiles a kernel for any type."""
    for x in tensors:
        if x is not None:
            check("an input", x, shape, x.dtype, like.device)
            require(x.is_contiguous(), "an input must have no gaps")


def add_norm(residual: Tensor, delta: Tensor | None, delta_gain: Tensor | None, gain: Tensor, eps: float) -> Tensor:
    """Adds `delta` to `residual` in place, normed first if it has a gain. Returns the RMS norm of the sum."""
    out, (rows, width) = torch.empty_like(residual), residual.shape
    delta = None if delta is None else delta.contiguous()
    _check(residual, (rows, width), residual, delta)
    _check(residual, (width,), gain, delta_gain)
    add_norm_kernel[(rows,)](residual, delta, delta_gain, gain, out, eps, width, next_power_of_2(width), num_warps=8)
    return out


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """Returns SiLU(gate) * up, or the same with GELU. Both may be columns of one wider tensor."""
    rows, width = gate.shape
    check("up", up, gate.shape, gate.dtype, gate.device)
    gate, up, out = dense_rows(gate), dense_rows(up), gate.new_empty(rows, width)
    gated_kernel[rows, cdiv(width, GATED_BLOCK)](gate, up, out, gate.stride(0), up.stride(0), width, gelu, GATED_BLOCK)
    return out


def rotate_store(
    qkv: list[Tensor], pools: list[Tensor], targets: Tensor, angles: list[Tensor], gains: Gains, eps: float
) -> Tensor:
    """Norms and rotates q and k, writes k and v to the rows `targets` of their pools, and returns q by heads.

    `targets` lies on the device, so the caller must have checked its values.
    """
    (rows, width), (_, kv_heads, dim) = qkv[0].shape, pools[0].shape
    out = qkv[0].new_empty(rows, heads := width // dim, dim)
    for x, count in zip(qkv := list(map(dense_rows, qkv)), (heads, kv_heads, kv_heads), strict=True):
        check("q, k or v", x, (rows, count * dim), x.dtype, out.device)
    _check(out, pools[0].shape, *pools)
    _check(out, (rows,), targets)
    _check(out, (rows, dim), *(x.flatten(0, -2) for x in angles))
    _check(out, (dim,), *gains)
    sizes = heads, kv_heads, dim, *(next_power_of_2(size) for size in (heads, kv_heads, dim // 2))
    rotate_store_kernel[(rows,)](*qkv, out, *pools, targets, *angles, *gains, *(x.stride(0) for x in qkv), eps, *sizes)
    return out
