"""Calibrated rounding of one matrix. `hessian` is X.T @ X over the layer's inputs: [K, K]."""

from collections.abc import Callable

import torch
from torch import Tensor

from quant.nvfp4 import BLOCK, MAX_VALUE, FP4Weight, global_scale_for, round_scales, round_values

TOP_SCALE = 256.0  # below E4M3's 448, so that the search can also go above the largest block's scale
STEPS = range(-2, 7)  # of the E4M3 grid, around the scale that maps a block's largest weight to 6
DAMPING = 0.02  # of the mean of the Hessian's diagonal
LAZY_COLUMNS = 128  # errors reach the columns beyond in one matmul

RoundBlock = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # `round_block`, or a kernel for it


def search(weight: Tensor, hessian: Tensor, round_block: RoundBlock) -> FP4Weight:
    """Gives each block the scale that changes the layer's output least, under its own 16x16 Hessian."""
    global_scale = global_scale_for(weight, TOP_SCALE)
    columns = (weight.float() * global_scale).T.contiguous()  # [K, N]
    hessian = _damped(hessian)
    scales = []
    for start in range(0, len(columns), BLOCK):
        span = slice(start, start + BLOCK)
        columns[span], scale = _round(round_block, columns[span], hessian[span, span], hessian.new_zeros(BLOCK, BLOCK))
        scales.append(scale)
    return FP4Weight.from_values(columns.T.contiguous(), torch.stack(scales, dim=1), global_scale)


def gptq(weight: Tensor, hessian: Tensor, round_block: RoundBlock) -> FP4Weight:
    """Rounds column by column, and moves each error into the columns not yet rounded (Frantar et al. 2022)."""
    global_scale = global_scale_for(weight, TOP_SCALE)
    order = _loudest_first(hessian.diagonal())
    columns = (weight.float() * global_scale).T.contiguous()[order]  # [K, N]
    # With H = R @ R.T and R upper triangular, the rows of R's inverse say how an error spreads.
    root = torch.linalg.cholesky(_damped(hessian)[order][:, order].flip(0, 1)).flip(0, 1)
    spread = torch.linalg.solve_triangular(root, torch.eye(len(root), device=root.device), upper=True)
    pivots = spread.diagonal().clone()
    spread /= pivots[:, None]
    values, scales = torch.empty_like(columns), []
    for first in range(0, len(columns), LAZY_COLUMNS):
        last = min(first + LAZY_COLUMNS, len(columns))
        for start in range(first, last, BLOCK):
            stop = start + BLOCK
            # What is left of a column's error once the later columns have absorbed what they can.
            remainder = torch.diag(pivots[start:stop] ** -2)
            values[start:stop], scale = _round(
                round_block, columns[start:stop], remainder, spread[start:stop, start:stop]
            )
            scales.append(scale)
            columns[stop:last].addmm_(spread[start:stop, stop:last].T, columns[start:stop], alpha=-1)
        columns[last:].addmm_(spread[first:last, last:].T, columns[first:last], alpha=-1)
    block_order = order[::BLOCK] // BLOCK
    scale = torch.stack(scales, dim=1)[:, block_order.argsort()].contiguous()
    return FP4Weight.from_values(values[order.argsort()].T.contiguous(), scale, global_scale)


def _damped(hessian: Tensor) -> Tensor:
    hessian = hessian.float()
    mean = hessian.diagonal().mean().clamp(min=torch.finfo(torch.float32).tiny)
    return hessian / mean + DAMPING * torch.eye(len(hessian), device=hessian.device)


def _loudest_first(energy: Tensor) -> Tensor:
    """Returns an order of the columns that keeps each block together, as the format's scales need."""
    within = energy.view(-1, BLOCK).sort(dim=1, descending=True)
    between = within.values[:, 0].argsort(descending=True)
    return (within.indices[between] + BLOCK * between[:, None]).flatten()


def _round(round_block: RoundBlock, block: Tensor, hessian: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    plain = round_scales(block.abs().amax(0) / MAX_VALUE).to(torch.float8_e4m3fn).view(torch.uint8)
    codes = (plain + torch.tensor(STEPS, device=block.device)[:, None]).clamp_(1, 126)  # 0 is zero, 127 NaN
    candidates = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    return round_block(block, candidates, hessian, spread)


def round_block(block: Tensor, candidates: Tensor, hessian: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds `block` [16, N] and leaves its errors in it. Returns the values, and the scale of each of the N rows.

    The scale is the one of `candidates` [steps, N] whose errors `hessian` weighs least. Each column's
    error then moves into the later ones, by that row of `spread`.
    """
    errors = round_values(block[:, None] / candidates).mul_(candidates).sub_(block[:, None]).flatten(1)
    losses = (hessian @ errors).mul_(errors).sum(0).view_as(candidates)
    scale, values = candidates.gather(0, losses.min(0, keepdim=True).indices)[0], torch.empty_like(block)
    for k in range(BLOCK):
        values[k] = round_values(block[k] / scale)
        block[k + 1 :].addr_(spread[k, k + 1 :], block[k].addcmul_(values[k], scale, value=-1), alpha=-1)
    return values, scale
