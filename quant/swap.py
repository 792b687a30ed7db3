"""Swaps a model's linear layers for ones that compute on packed weights. The model knows nothing of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from conf.schema import EngineSettings
from quant.cpu.linear import CpuBF16Linear, CpuFP4Linear
from quant.layers import StoredFP4, linears, matrix, sibling_groups
from quant.linear import PackedLinear
from quant.nvfp4 import BLOCK


class Sibling(nn.Module):
    """One of q, k and v, or of gate and up. The first to see an input multiplies for all of them."""

    def __init__(self, fused: PackedLinear, widths: list[int], index: int, pending: dict[int, Any]) -> None:
        super().__init__()
        self.fused, self.widths, self.index, self.pending = fused, widths, index, pending

    def forward(self, x: Tensor) -> Tensor:
        seen, out = self.pending.pop(self.index, (None, None))
        if seen is not x:
            parts = self.fused.multiply(x).split_with_sizes(self.widths, -1)
            self.pending.update((index, (x, part)) for index, part in enumerate(parts))
            _, out = self.pending.pop(self.index)
        return out


def to_kernels(module: nn.Module, device: torch.device, engine: EngineSettings, *, fuse: bool) -> None:
    """Gives each FP4 layer under `module` a kernel, and on a CPU each BF16 layer too. No weight is rounded.

    `fuse` joins siblings into one product. Such a model takes no adapter and no backward pass.
    """
    names = list(linears(module))
    for group in sibling_groups(names) if fuse else [[name] for name in names]:
        layers = [module.get_submodule(name) for name in group]
        if len({(type(layer), layer.bias is None) for layer in layers}) > 1:
            for name, layer in zip(group, layers, strict=True):
                module.set_submodule(name, _packed([layer], device, engine) or layer)
        elif packed := _packed(layers, device, engine):
            widths = [len(x.weight_packed if isinstance(x, StoredFP4) else matrix(x)) for x in layers]
            pending: dict[int, Any] = {}
            for index, name in enumerate(group):
                module.set_submodule(name, Sibling(packed, widths, index, pending) if group[1:] else packed)


def _packed(layers: Sequence[Any], device: torch.device, engine: EngineSettings) -> PackedLinear | None:
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(device)
    bf16_inputs = engine.activations == "bf16"
    if isinstance(layers[0], StoredFP4):
        weights = [layer.fp4.to(device) for layer in layers]
        if device.type == "cpu":
            return CpuFP4Linear(weights, bias, bf16_inputs)
        from quant.gpu.linear import TritonFP4Linear

        return TritonFP4Linear(weights, bias, engine.fused_gemm)
    first = matrix(layers[0])
    if device.type == "cpu" and first.dtype == torch.bfloat16 and first.shape[1] % BLOCK == 0:
        return CpuBF16Linear(torch.cat([matrix(layer) for layer in layers]), bias, bf16_inputs)
    return None


def kernels_in(module: nn.Module) -> list[str]:
    """What multiplies in `module`, in words."""
    return sorted(
        {
            layer.kernel if isinstance(layer, PackedLinear) else f"torch's own product in {matrix(layer).dtype}"
            for layer in linears(module).values()
        }
    )
