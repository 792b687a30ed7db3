"""Compiles each Triton kernel for each GPU, with no device. It needs a process without TRITON_INTERPRET."""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from modeling.gpu.kernels import tree_attention_kernel
from quant.gpu.kernels import expand_kernel, fused_kernel
from quant.gpu.linear import BLOCK_K, BLOCK_N

TARGETS = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx950": GPUTarget("hip", "gfx950", 64),
}
TYPES = {"packed": "*u8", "scales": "*u8", "row_scale": "*fp32", "scale": "fp32"}
TYPES |= dict.fromkeys(["x", "out", "q", "k", "v"], "*bf16")
TYPES |= dict.fromkeys(["fresh", "slots", "ends", "positions", "block_ends"], "*i32")
CONSTANTS = {"BLOCK_M": 16, "BLOCK_N": BLOCK_N, "BLOCK_K": BLOCK_K}
CONSTANTS |= {"HEADS": 8, "KV_HEADS": 2, "DIM": 128, "PADDED_DIM": 128, "BLOCK": 64}

if __name__ == "__main__":
    found = {}
    for kernel in (expand_kernel, fused_kernel, tree_attention_kernel):
        constants = {name: CONSTANTS[name] for name in kernel.arg_names if name in CONSTANTS}
        signature = {name: "constexpr" if name in constants else TYPES.get(name, "i32") for name in kernel.arg_names}
        for name, target in TARGETS.items():
            code = triton.compile(ASTSource(kernel, signature, constants), target=target).asm
            text = code.get("ptx") or code["amdgcn"]
            found[f"{kernel.__name__}/{name}"] = [word for word in ("wgmma", "mma.sync", "mfma") if word in text]
    print(json.dumps(found))
