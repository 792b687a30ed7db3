"""What is checked before native code gets a tensor's address. It knows nothing of the tensor's type or size."""

from collections.abc import Sequence

import torch
from torch import Tensor


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"A kernel cannot take its inputs: {problem}.")


def check(name: str, x: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    if x.shape != tuple(shape) or x.dtype != dtype or x.device != device:
        found = f"{x.dtype} {list(x.shape)} on {x.device}"
        require(False, f"{name} must be {dtype} {list(shape)} on {device}, and is {found}")


CPU = torch.device("cpu")


def floats(name: str, x: Tensor, *shape: int) -> Tensor:
    """Returns `x` without gaps, if it is an FP32 tensor of this shape on the CPU."""
    check(name, x, shape, torch.float32, CPU)
    return x.contiguous()


def float_rows(name: str, x: Tensor, *shape: int) -> Tensor:
    """Does the same, but leaves any gaps between the rows, for a kernel that takes their stride."""
    check(name, x, shape, torch.float32, CPU)
    return dense_rows(x)


def dense_rows(x: Tensor) -> Tensor:
    return x if x[:1].is_contiguous() else x.contiguous()
