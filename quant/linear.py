"""The base of every frozen Linear whose weights stay packed in memory."""

from typing import Any

import torch
from torch import Tensor, nn


class PackedLinear(nn.Linear):
    """Subclasses Linear, so that PEFT can put an adapter on it. Gradients reach its input only."""

    kernel: str  # a plain statement of what multiplies
    row_scale: Tensor  # float32: the reciprocal global scale of each row, since fused layers may differ

    def __init__(self, out_features: int, in_features: int) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = out_features, in_features

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Returns an empty tensor. Other libraries read a layer's device and type from it."""
        return self.row_scale[:0]

    def multiply(self, x: Tensor) -> Tensor:
        """Returns x @ W.T + bias."""
        raise NotImplementedError

    def multiply_transposed(self, grad: Tensor) -> Tensor:
        """Returns grad @ W."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        return _Multiply.apply(input, self) if input.requires_grad else self.multiply(input)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.kernel}"


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.multiply_transposed(grad), None
