"""Holds every kernel against its reference: torch for each alone, and transformers for the whole decoder."""

import copy
from collections import Counter

import numpy as np
import torch
import transformers
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from benchmarks.gpu.rig import TINY_SHAPE, Rig
from conf.schema import EngineSettings
from modeling.backends.attention_check import check_attention
from modeling.backends.cpu.backend import CpuBackend
from modeling.backends.cuda.inputs import KernelAttention
from modeling.backends.sampling import Draw, Sampling
from modeling.backends.shortcuts import check_close
from modeling.network.backbone import Backbone
from modeling.network.loading import place
from modeling.tree.attention import Heads
from quant.gpu.linear import TritonFP4Linear
from quant.gpu.tuning import ROWS, candidates
from quant.layers import StoredFP4
from quant.nvfp4 import round_to_nearest


def fp4_matmuls(rig: Rig) -> dict[str, float]:
    """The sizes are multiples of no tile, so every mask is used."""
    outputs, inputs = (48, 80) if rig.tiny else (1040, 4112)
    weight = round_to_nearest(torch.randn(outputs, inputs, device=rig.backend.device))
    bias = torch.randn(outputs, device=rig.backend.device, dtype=rig.dtype)
    layer = rig.backend.linear([StoredFP4(weight, bias)], EngineSettings(fused_gemm=False), rig.dtype)
    rig.backend.shortcuts.report.pop("fused FP4 matmul", None)  # it is tried below, tile by tile
    assert isinstance(layer, TritonFP4Linear), "the expansion kernel failed its check at load"
    errors = {"expansion": check_close(layer.expand(torch.float32), weight.expand(), exact=True), "fused": 0.0}
    for rows in ROWS[: 1 if rig.tiny else 4]:
        x = torch.randn(rows - 1, inputs, device=rig.backend.device, dtype=rig.dtype)
        expected = linear(x.float(), weight.expand(), bias.float())
        for tile in candidates(rows, inputs):
            errors["fused"] = max(errors["fused"], check_close(layer.fused(x, tile), expected, tolerance=0.01))
    return errors | {"FP8": check_close(layer.in_fp8(x), expected, tolerance=0.06)}


def attention(rig: Rig) -> dict[str, float]:
    heads, device = Heads(2, 1, 16, rig.dtype) if rig.tiny else Heads(32, 8, 128, rig.dtype), rig.backend.device
    return {
        "tree and decode": check_attention(KernelAttention(heads, device), heads, device),
        "backward": check_attention(KernelAttention(heads, device, gradients=True), heads, device, gradients=True),
    }


@torch.no_grad()
def decoders(rig: Rig) -> dict[str, float]:
    """Between them, these two use every variant of the kernels between the matmuls."""
    errors = {}
    for family in ("qwen2", "gemma3_text"):
        config: PreTrainedConfig = transformers.AutoConfig.for_model(family, **TINY_SHAPE, initializer_range=0.1)
        plain = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
        ours, engine = copy.deepcopy(plain).to(rig.dtype), EngineSettings(prefix_cache_mb=1)
        place(ours, rig.backend, engine, fuse=True)
        (backbone := Backbone(ours, rig.backend)).accelerate(engine)
        [path] = rig.paths(config, (20,))
        backbone([path[:9]])
        expected = plain(torch.tensor([path])).last_hidden_state[0]
        errors[family] = check_close(backbone([path]).states.cpu(), expected, tolerance=0.03)
    return errors


def sampling(rig: Rig) -> dict[str, float]:
    """Rounding may move a draw that falls on the edge between two tokens."""
    options = [Sampling(0), Sampling(), Sampling(0.7, 0.9), Sampling(1, 0.8, 40, 0.05), Sampling(1, 1, 0, 0, 1, 1)]
    uniforms = np.random.default_rng(0).random(20)
    draws = [Draw(option, Counter({1: 2}), uniform) for option in options for uniform in uniforms]
    logits = 3 * torch.randn(len(draws), 2000)
    found, expected = rig.backend.sample(logits.to(rig.backend.device), draws), CpuBackend().sample(logits, draws)
    differing = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True)) / len(draws)
    assert differing <= 0.02, f"{differing:.0%} of the draws differ from the CPU's"
    return {"draws": differing}


def run(rig: Rig) -> None:
    torch.manual_seed(0)
    for check in (fp4_matmuls, attention, decoders, sampling):
        with rig.step(name := check.__name__.replace("_", " ")):
            errors = ", ".join(f"{part} {error:.1e}" for part, error in check(rig).items())
            print(f"{name} agree. Relative errors: {errors}", flush=True)
