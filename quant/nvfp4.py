"""The NVFP4 format: 4-bit E2M1 codes, an E4M3 scale for each 16 weights, and one global divisor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant.checks import check, require

BLOCK = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
VALUES = MAGNITUDES + tuple(-magnitude for magnitude in MAGNITUDES)  # by code: bit 3 is the sign
MAX_VALUE = 6.0
MAX_SCALE = 448.0
MIN_SCALE = 2.0**-9


@dataclass(frozen=True)
class FP4Weight:
    """Holds a matrix [N, K] as compressed-tensors stores it: weight = value(code) * scale / global_scale."""

    packed: Tensor  # uint8 [N, K/2], the even column in the low nibble
    scale: Tensor  # float8_e4m3fn [N, K/16]
    global_scale: Tensor  # float32 [1]

    def check(self) -> "FP4Weight":
        """Returns itself, if its tensors have the types and shapes that the kernels count on."""
        (rows, half), device = self.packed.shape, self.packed.device
        require(rows and half and 2 * half % BLOCK == 0, "an FP4 matrix needs rows, of a multiple of 16 weights")
        check("the packed weights", self.packed, (rows, half), torch.uint8, device)
        check("the scales", self.scale, (rows, 2 * half // BLOCK), torch.float8_e4m3fn, device)
        check("the global scale", self.global_scale, (1,), torch.float32, device)
        return self

    @classmethod
    def from_values(cls, values: Tensor, scale: Tensor, global_scale: Tensor) -> "FP4Weight":
        """Packs `values` [N, K], which already lie on the E2M1 grid."""
        size = values.abs()
        # The grid is 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
        index = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4)
        codes = index.to(torch.uint8) | (values < 0).to(torch.uint8) << 3
        return cls(codes[:, 0::2] | codes[:, 1::2] << 4, scale.to(torch.float8_e4m3fn), global_scale)

    @property
    def shape(self) -> tuple[int, int]:
        return self.packed.shape[0], self.packed.shape[1] * 2

    def expand(self) -> Tensor:
        """Returns the dense FP32 matrix."""
        values = torch.tensor(VALUES, device=self.packed.device)
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)  # by byte
        blocks = torch.embedding(pairs, self.packed.int()).view(*self.scale.shape, BLOCK)
        return blocks.mul_((self.scale.float() / self.global_scale)[..., None]).view(self.shape)

    def to(self, device: torch.device | str) -> "FP4Weight":
        return FP4Weight(self.packed.to(device), self.scale.to(device), self.global_scale.to(device))

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors under their names in a checkpoint."""
        return {
            "weight_packed": self.packed,
            "weight_scale": self.scale,
            "weight_global_scale": self.global_scale,
        }


def round_values(x: Tensor) -> Tensor:
    """Rounds FP32 `x` to the nearest E2M1 value, ties to the even code."""
    x = x.clamp(-MAX_VALUE, MAX_VALUE)
    # Adding 1.5 * 2**22 times x's power of two pushes all but one mantissa bit out of the float.
    shifter = x.abs().clamp_(min=1.0)
    shifter.view(torch.int32).bitwise_and_(0x7F800000).add_((22 << 23) + (1 << 22))
    return x.add_(shifter).sub_(shifter)


def round_scales(x: Tensor) -> Tensor:
    """Rounds to the nearest E4M3 value that is neither zero nor NaN, and returns it in FP32."""
    return x.clamp(MIN_SCALE, MAX_SCALE).to(torch.float8_e4m3fn).float()


def global_scale_for(weight: Tensor, top_scale: float = MAX_SCALE) -> Tensor:
    """Returns the divisor that gives the block with the largest weight the scale `top_scale`."""
    largest = weight.abs().max().float().reshape(1)
    return torch.where(largest > 0, MAX_VALUE * top_scale / largest, 1.0)


def round_to_nearest(weight: Tensor) -> FP4Weight:
    """Quantises without calibration: each block's largest weight becomes 6."""
    global_scale = global_scale_for(weight)
    blocks = (weight.float() * global_scale).reshape(len(weight), -1, BLOCK)
    scale = round_scales(blocks.abs().amax(-1) / MAX_VALUE)
    return FP4Weight.from_values(round_values(blocks / scale[..., None]).flatten(1), scale, global_scale)
