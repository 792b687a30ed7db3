"""Compiles the Triton kernels for each GPU, with no device. It needs a process without TRITON_INTERPRET.

The launches are those of the real launchers, so every constant and option is one that is shipped.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from modeling.backends.attention_check import SLOTS, probe_batches
from modeling.backends.cuda import layers
from modeling.backends.cuda.inputs import KernelAttention
from modeling.tree.attention import Heads
from quant.gpu.linear import TritonFP4Linear
from quant.gpu.tuning import ROWS, candidates
from quant.nvfp4 import round_to_nearest

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 89, 90, 120)}
TARGETS["gfx950"] = GPUTarget("hip", "gfx950", 64)


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def launch_all(target, every_tile):
    """Shared memory grows with a tile, so by default only Hopper gets all of them, and the others the extremes."""
    layer = TritonFP4Linear([round_to_nearest(torch.randn(128, 512))], torch.zeros(128), target.startswith("sm"))
    layer.expand(torch.bfloat16)
    tiles = [tile for rows in ROWS[:4] for tile in candidates(rows, 512)]
    for tile in tiles if every_tile or target == "sm_90" else [tile for tile in tiles if tile.warps == 8][1:]:
        layer.fused(bf16(tile.rows, 512), tile)
    if target != "sm_80":  # it has no FP8
        with mock.patch("torch._scaled_mm"):
            layer.in_fp8(bf16(4, 512))

    tree, step = probe_batches()
    for dim in (128, 256) if every_tile or target == "sm_89" else (128,):
        attention = KernelAttention(Heads(8, 2, dim, torch.bfloat16), torch.device("cpu"), gradients=True)
        pools = bf16(SLOTS, 2, dim), bf16(SLOTS, 2, dim)
        attention(step)(bf16(len(step), 8, dim), *pools, 0.1, None)
        attention(tree)(bf16(len(tree), 8, dim).requires_grad_(), *pools, 0.1, None).sum().backward()

    gain, angles = torch.ones(2560), [bf16(3, 128)] * 2
    for delta, extra in ((None, None), (bf16(3, 2560), gain)):
        layers.add_norm(bf16(3, 2560), delta, extra, gain, 1e-6)
        layers.gated(bf16(3, 2560), bf16(3, 2560), gelu=extra is not None)
        qkv, targets = [bf16(3, 3584), bf16(3, 512), bf16(3, 512)], torch.zeros(3, dtype=torch.int32)
        of_heads = None if extra is None else torch.ones(128)
        layers.rotate_store(qkv, [bf16(9, 4, 128)] * 2, targets, angles, (of_heads, of_heads), 1e-6)


def compile_for(target, every_tile):
    found = {}

    def launcher(kernel, grid):
        def compile(*arguments, **options):
            named = list(zip(kernel.params, arguments, strict=True))
            constants = {p.name: value for p, value in named if p.is_constexpr or value is None}
            signature = {p.name: "constexpr" if p.name in constants else mangle_type(value) for p, value in named}
            aligned = [
                p.num
                for p, value in named
                if torch.is_tensor(value)
                or (signature[p.name] == "i32" and not p.do_not_specialize and value % 16 == 0)
            ]
            if (key := repr((kernel.fn.__name__, signature, constants, options))) in found:
                return
            source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
            compiled = triton.compile(source, target=TARGETS[target], options=options)
            code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
            found[key] = {
                "target": target,
                "kernel": kernel.fn.__name__,
                "constants": str(constants | options),
                "shared_bytes": compiled.metadata.shared,
                "tensor_cores": any(word in code for word in ("wgmma", "mma.sync", "mfma")),
            }

        return compile

    with mock.patch.object(triton.runtime.KernelInterface, "__getitem__", launcher):
        launch_all(target, every_tile)
    return list(found.values())


if __name__ == "__main__":
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = pool.map(compile_for, TARGETS, ["--every-tile" in sys.argv] * len(TARGETS))
        print(json.dumps([row for rows in results for row in rows]))
