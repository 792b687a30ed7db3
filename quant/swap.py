"""Swaps a model's linear layers for ones that compute on packed weights. The model knows nothing of it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from quant.layers import LinearLayer, linears, matrix, only_multiplies, shape_of, sibling_groups
from quant.linear import PackedLinear

Pack = Callable[[Sequence[LinearLayer]], nn.Linear | None]  # one layer with the rows of several, or None to keep them


class Sibling(nn.Module):
    """Stands for one of q, k and v, or of gate and up. The first to see an input multiplies for all of them."""

    def __init__(
        self, fused: nn.Linear, widths: list[int], index: int, pending: dict[int, tuple[Tensor, Tensor]]
    ) -> None:
        super().__init__()
        self.fused, self.widths, self.index, self.pending = fused, widths, index, pending

    def forward(self, x: Tensor) -> Tensor:
        if (waiting := self.pending.pop(self.index, None)) and waiting[0] is x:
            return waiting[1]
        parts = self.fused(x).split_with_sizes(self.widths, -1)
        self.pending.update((index, (x, part)) for index, part in enumerate(parts) if index != self.index)
        return parts[self.index]


def to_kernels(module: nn.Module, pack: Pack, *, fuse: bool) -> None:
    """Replaces each linear layer under `module` with what `pack` makes of it.

    `fuse` joins siblings into one matrix multiplication. Such a model takes no adapter and no backward pass.
    """
    found = {name: x for name, x in linears(module).items() if not isinstance(x, PackedLinear) and only_multiplies(x)}
    groups = sibling_groups(found) if fuse else [[name] for name in found]
    del found  # each dense layer is freed as soon as it is packed
    for group in groups:
        layers = [module.get_submodule(name) for name in group]
        if len({(type(layer), layer.bias is None) for layer in layers}) > 1:
            for name, layer in zip(group, layers, strict=True):
                module.set_submodule(name, pack([layer]) or layer)
        elif packed := pack(layers):
            widths = [shape_of(layer)[0] for layer in layers]
            pending: dict[int, tuple[Tensor, Tensor]] = {}
            for index, name in enumerate(group):
                module.set_submodule(name, Sibling(packed, widths, index, pending) if group[1:] else packed)


def joined_bias(layers: Sequence[LinearLayer]) -> Tensor | None:
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return torch.cat(biases) if biases else None


def kernels_in(module: nn.Module) -> list[str]:
    """Describes the matmul kernels that `module` uses."""
    return sorted(
        {
            layer.kernel if isinstance(layer, PackedLinear) else f"torch's own matmul in {matrix(layer).dtype}"
            for layer in linears(module).values()
        }
    )
