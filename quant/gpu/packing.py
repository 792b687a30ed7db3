"""Repacks NVFP4 weights at load, so that a kernel decodes them element by element, in registers.

A tile is 64 rows of 256 columns, and the tiles of a row of tiles follow one another. A 16-bit word holds the codes of
four columns that are 64 apart. Each code's bits lie where a shift and a mask turn them into a BF16 number.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quant.nvfp4 import BLOCK

TILE_ROWS, RUN = 64, 64
TILE_COLUMNS = 4 * RUN
PADDED_ROWS = 128  # the most that one program of a kernel takes


def repack(packed: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the words and the scales, from uint8 codes [N, K/2] and FP32 scales [N, K/16] with E4M3's values."""
    rows, columns = -len(packed) % PADDED_ROWS, -2 * packed.shape[1] % TILE_COLUMNS
    packed, scale = pad(packed, (0, columns // 2, 0, rows)), pad(scale, (0, columns // BLOCK, 0, rows))
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*scale.shape, BLOCK)
    # A repacked scale is positive. A negative one gives its sign to its codes, and a zero makes them zero.
    codes = (codes ^ 8 * (scale < 0)[..., None].to(torch.uint8)) * (scale != 0)[..., None]
    planes = codes.view(len(codes) // TILE_ROWS, TILE_ROWS, -1, 4, RUN).permute(3, 0, 2, 1, 4)

    words = torch.zeros(planes.shape[1:], dtype=torch.int32, device=packed.device)
    for plane, code in enumerate(planes):
        sign, size = (code >> 3).int(), (code & 7).int()
        if plane < 3:
            words |= (sign << 15 | size << 6) >> 3 * plane
        else:  # the four bits that are left
            words |= sign << 14 | size >> 2 << 13 | (size & 3) << 10

    # Five bits of exponent and three of mantissa, so that E4M3's subnormal numbers are normal.
    bits = torch.where(scale == 0, 1.0, scale.abs()).bfloat16().view(torch.int16).int()
    by_plane = ((bits >> 4) - (118 << 3)).to(torch.uint8).view(len(words), TILE_ROWS, -1, 4, RUN // BLOCK)
    return words.to(torch.int16), by_plane.permute(0, 2, 1, 4, 3).contiguous().view(torch.int32)
