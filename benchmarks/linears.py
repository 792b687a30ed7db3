"""`python -m benchmarks.linears`: our FP4 products against every dense one. It needs only the tensor libraries.

On a CPU, the 120 joined linears of SmolLM2-135M. On a GPU, those of two layers of a 27B model.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from benchmarks.timing import medians
from modeling import machine
from modeling.network import default_device
from quant.cpu.linear import CpuBF16Linear, CpuFP4Linear
from quant.nvfp4 import round_to_nearest

Product = Callable[[Tensor], Tensor]
SMALL = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30
LARGE = [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)] * 2


def _onednn(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def on_cpu(weight: Tensor) -> dict[tuple[str, torch.dtype], Product]:
    return {
        ("our FP4", torch.float32): CpuFP4Linear([round_to_nearest(weight)], None, True).multiply,
        ("our BF16", torch.float32): CpuBF16Linear(weight, None, True).multiply,
        ("torch FP32", torch.float32): functools.partial(linear, weight=weight.float()),
        ("torch BF16", torch.bfloat16): functools.partial(linear, weight=weight),
        ("oneDNN FP32", torch.float32): _onednn(weight.float()),
    }


def on_gpu(weight: Tensor) -> dict[tuple[str, torch.dtype], Product]:
    from quant.gpu.linear import TritonFP4Linear

    fp4 = [round_to_nearest(weight)]
    return {
        ("our FP4, engine.fused_gemm", torch.bfloat16): TritonFP4Linear(fp4, None, fused=True).multiply,
        ("our FP4, expanded", torch.bfloat16): TritonFP4Linear(fp4, None, fused=False).multiply,
        ("cuBLAS BF16", torch.bfloat16): functools.partial(linear, weight=weight),
    }


def _run_all(products: list[Product], inputs: list[Tensor]) -> None:
    for product, x in zip(products, inputs, strict=True):
        product(x)
    if inputs[0].is_cuda:
        torch.cuda.synchronize()


@torch.no_grad()
def main() -> None:
    machine.claim()
    device = default_device()
    shapes, rivals_of, sizes = SMALL, on_cpu, [1, 8, 32, 300]
    if device.type == "cuda":
        shapes, rivals_of, sizes = LARGE, on_gpu, [1, 16, 64, 128, 1024, 4096]
    layers = [rivals_of(0.02 * torch.randn(shape, device=device).bfloat16()) for shape in shapes]
    print(f"Milliseconds for {len(shapes)} products, on {machine.describe(device)}.")
    for rows in sizes:
        rivals = {}
        for name, dtype in layers[0]:
            inputs = {k: torch.randn(rows, k, device=device, dtype=dtype) for k in {k for _, k in shapes}}
            products = [layer[name, dtype] for layer in layers]
            rivals[name] = functools.partial(_run_all, products, [inputs[k] for _, k in shapes])
        times = medians(rivals, rounds=max(3, 40 // rows) if device.type == "cpu" else 30)
        fp4, dense = (min(t for name, t in times.items() if ("FP4" in name) == side) for side in (True, False))
        figures = ", ".join(f"{name} {1000 * t:.2f}" for name, t in times.items())
        print(f"M = {rows}: {figures}. FP4 is {dense / fp4:.2f}x the fastest dense.")


if __name__ == "__main__":
    main()
