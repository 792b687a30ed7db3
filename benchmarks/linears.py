"""`python -m benchmarks.linears`: the CPU's FP4 matmul against every dense one, on SmolLM2-135M's 120 joined layers.

It needs only the tensor libraries. On a GPU it is `python -m benchmarks.gpu matmul`.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from benchmarks.gpu.__main__ import run_part
from benchmarks.timing import medians
from modeling.backends import machine
from modeling.backends.cpu.backend import CpuBackend
from quant.cpu.jit import supported_isas
from quant.cpu.linear import CpuBF16Linear, CpuFP4Linear
from quant.nvfp4 import round_to_nearest

Matmul = Callable[[Tensor], Tensor]
SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30


def _onednn(weight: Tensor) -> Matmul:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def rivals_of(weight: Tensor) -> dict[tuple[str, torch.dtype], Matmul]:
    return {
        ("our FP4", torch.float32): CpuFP4Linear([round_to_nearest(weight)], None, True).multiply,
        ("our BF16", torch.float32): CpuBF16Linear(weight, None, True).multiply,
        ("torch FP32", torch.float32): functools.partial(linear, weight=weight.float()),
        ("torch BF16", torch.bfloat16): functools.partial(linear, weight=weight),
        ("oneDNN FP32", torch.float32): _onednn(weight.float()),
    }


def _run_all(matmuls: list[Matmul], inputs: list[Tensor]) -> None:
    for matmul, x in zip(matmuls, inputs, strict=True):
        matmul(x)


@torch.no_grad()
def main() -> None:
    if torch.cuda.is_available():
        run_part("matmul", tiny=False)
        return
    machine.claim()
    layers = [rivals_of(0.02 * torch.randn(shape).bfloat16()) for shape in SHAPES]
    print(f"Milliseconds for {len(SHAPES)} matmuls, on {CpuBackend().describe()}, with {supported_isas()[0]}.")
    for rows in (1, 8, 32, 300):
        variants = {}
        for name, dtype in layers[0]:
            inputs = {k: torch.randn(rows, k, dtype=dtype) for k in {k for _, k in SHAPES}}
            matmuls = [layer[name, dtype] for layer in layers]
            variants[name] = functools.partial(_run_all, matmuls, [inputs[k] for _, k in SHAPES])
        times = medians(variants, rounds=max(3, 40 // rows))
        fp4, dense = (min(t for name, t in times.items() if ("FP4" in name) == side) for side in (True, False))
        figures = ", ".join(f"{name} {1000 * t:.2f}" for name, t in times.items())
        print(f"M = {rows}: {figures}. FP4 is {dense / fp4:.2f}x the fastest dense.")


if __name__ == "__main__":
    main()
