"""The base of every frozen Linear whose weights stay packed in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quant.checks import require


class PackedLinear(nn.Linear):
    """Subclasses Linear, so that PEFT can put an adapter on it. Gradients reach its input only."""

    kernel: str  # a plain statement of what multiplies
    row_scale: Tensor  # float32: the reciprocal global scale of each row, since fused layers may differ

    def __init__(self, out_features: int, in_features: int, bias: Tensor | None) -> None:
        nn.Module.__init__(self)
        require(bias is None or bias.shape == (out_features,), "a bias must have a value for each row")
        self.out_features, self.in_features, self._has_bias = out_features, in_features, bias is not None
        self.dtype = torch.float32  # of its inputs, and so of the weights that it shows

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Returns the dense matrix. It is only expanded for a model that computes with it, such as Mamba."""
        weight = self.row_scale.new_empty(1, dtype=self.dtype).expand(self.out_features, self.in_features)
        lazy = weight.as_subclass(_LazyWeight)
        lazy.layer = self
        return lazy

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return self.get_buffer("offsets")[: self.out_features].to(self.dtype) if self._has_bias else None

    def expand(self, dtype: torch.dtype) -> Tensor:
        """Returns a dense copy of the matrix."""
        raise NotImplementedError

    def check_input(self, x: Tensor) -> None:
        if x.shape[-1:] != (self.in_features,) or x.device != self.row_scale.device:
            expected = f"{self.in_features} input features on {self.row_scale.device}"
            require(False, f"expected {expected}, got {list(x.shape)} on {x.device}")

    def multiply(self, x: Tensor) -> Tensor:
        """Returns x @ W.T + bias."""
        raise NotImplementedError

    def multiply_transposed(self, grad: Tensor) -> Tensor:
        """Returns grad @ W."""
        return grad @ self.expand(grad.dtype)

    def forward(self, input: Tensor) -> Tensor:
        return _Multiply.apply(input, self) if input.requires_grad else self.multiply(input)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.kernel}"


class _LazyWeight(Tensor):
    """Tells its type, shape and device at no cost. Anything else expands the layer's matrix."""

    layer: PackedLinear

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        described = getattr(getattr(func, "__self__", None), "__name__", func.__name__)
        if described in ("dtype", "device", "shape", "ndim", "requires_grad", "is_meta", "size", "dim"):
            return super().__torch_function__(func, (cls,), args, kwargs)
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.layer.expand(lazy.layer.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.multiply_transposed(grad), None
