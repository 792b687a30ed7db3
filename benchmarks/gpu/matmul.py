"""The FP4 matmul against cuBLAS, on the four joined matrices of a 27B model's layer."""

import functools
from typing import Any

import torch
from torch.nn.functional import linear

from benchmarks.gpu.rig import Rig, matrices
from conf.schema import EngineSettings
from quant.layers import StoredFP4
from quant.nvfp4 import round_to_nearest

ROWS = 1, 16, 64, 256, 1024, 4096


@torch.no_grad()
def run(rig: Rig) -> None:
    backend, variants = rig.backend, dict[str, list[Any]]()
    shapes = matrices(rig.config("27b", memory_share=1000))
    for shape in shapes:
        weight = 0.02 * torch.randn(shape, device=backend.device, dtype=rig.dtype)
        stored = StoredFP4(round_to_nearest(weight), None)
        variants.setdefault("cuBLAS", []).append(functools.partial(linear, weight=weight))
        for name, activations in (("FP4", "bf16"), ("FP4 with FP8", "fp8")):
            variants.setdefault(name, []).append(backend.linear([stored], EngineSettings(activations), rig.dtype))
    floor = sum(outputs * inputs for outputs, inputs in shapes) * 9 / 16 / rig.bandwidth
    print(f"FP4's memory floor is {1000 * floor:.3f} ms, at {rig.bandwidth / 1e12:.2f} TB/s.")
    print("Targets: 2.3x up to 16 rows; from 1,024 rows 0.85x, and 1.3x with FP8.")
    for rows in (1, 20) if rig.tiny else ROWS:
        with rig.step(f"{rows} rows"):
            inputs = [torch.randn(rows, size, device=backend.device, dtype=rig.dtype) for _, size in shapes]
            times = {
                name: sum(backend.time(functools.partial(layer, x)) for layer, x in zip(layers, inputs, strict=True))
                for name, layers in variants.items()
            }
            figures = (f"{name} {1000 * time:.3f} ms ({times['cuBLAS'] / time:.2f}x)" for name, time in times.items())
            print(f"{rows} rows: {', '.join(figures)}", flush=True)
