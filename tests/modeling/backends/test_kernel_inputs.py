"""Whatever a kernel is given, it refuses it or gives torch's result. A read out of bounds would do neither."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modeling.backends.cpu.attention import CpuAttention
from modeling.backends.cpu.functions import rms_norm, rotate, swiglu
from modeling.backends.cuda import layers
from modeling.backends.cuda.inputs import KernelAttention
from modeling.tree.attention import Heads, TiledAttention
from modeling.tree.batch import Batch
from modeling.tree.packing import pack
from quant import rounding
from quant.cpu.linear import CpuBF16Linear, CpuFP4Linear
from quant.cpu.rounding import round_block
from quant.gpu.linear import TritonFP4Linear
from quant.nvfp4 import FP4Weight, round_to_nearest

TREE = Batch.of(pack([(1, 2, 3), (1, 2, 4), (5,)]))
CPU = torch.device("cpu")
STRIDES = {
    "gaps between rows": lambda x: torch.stack([x, x.clone().fill_(torch.nan)], 1)[:, 0],
    "gaps between values": lambda x: torch.stack([x, x.clone().fill_(torch.nan)], -1)[..., 0],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "one row for all": lambda x: x[:1].expand_as(x),
    "one value for all": lambda x: x[..., :1].expand_as(x),
}
FAULTS = {
    "narrow": lambda x: x.bfloat16(),
    "wide": lambda x: x.double(),
    "bytes": lambda x: x.abs().to(torch.uint8),
    "fewer rows": lambda x: x[1:].clone(),
    "shorter rows": lambda x: x[..., : x.shape[-1] // 2].clone(),
    "odd rows": lambda x: x[..., 1:].clone(),
    "empty": lambda x: x[..., :0].clone(),
    "flat": lambda x: x.flatten().clone(),
    "no memory": lambda x: x.to("meta"),
}
WEIGHT = torch.randn(20, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
FP4 = round_to_nearest(WEIGHT)


def plain_rotate(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None, : x.shape[-1] // 2], sin[:, None, : x.shape[-1] // 2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rounded(work):
    return lambda block, candidates, *squares: work(block.clone(), candidates.abs() + 0.1, *squares)[1]


KERNELS = {  # the kernel, torch's way, and the shapes of their inputs
    "norm": (
        lambda x, gain: rms_norm(x, gain, 1e-6),
        lambda x, gain: torch.rms_norm(x, gain.shape, gain, 1e-6),
        [(3, 32), (32,)],
    ),
    "rotate": (rotate, plain_rotate, [(3, 2, 32), (3, 32), (3, 32)]),
    "swiglu": (swiglu, lambda gate, up: torch.nn.functional.silu(gate) * up, [(3, 32), (3, 32)]),
    "attention": (
        lambda *qkv: CpuAttention(TREE)(*qkv, 0.2, None),
        lambda *qkv: TiledAttention(TREE, CPU)(*qkv, 0.2, None),
        [(5, 4, 16), (5, 2, 16), (5, 2, 16)],
    ),
    "bf16 matmul": (
        lambda x, bias: CpuBF16Linear(WEIGHT, bias, False)(x),
        lambda x, bias: x @ WEIGHT.float().T + bias,
        [(3, 32), (20,)],
    ),
    "fp4 matmul": (
        lambda x, bias: CpuFP4Linear([FP4], bias, False)(x),
        lambda x, bias: x @ FP4.expand().T + bias,
        [(3, 32), (20,)],
    ),
    "rounding": (rounded(round_block), rounded(rounding.round_block), [(16, 32), (3, 32), (16, 16), (16, 16)]),
}


@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=200)
@given(data=st.data())
@torch.no_grad()
def test_a_kernel_takes_any_strides_and_refuses_or_converts_all_else(name, data):
    kernel, plain, shapes = KERNELS[name]
    random = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    changes = [data.draw(st.none() | st.sampled_from([*STRIDES, *FAULTS])) for _ in shapes]
    inputs = [torch.randn(shape, generator=random) for shape in shapes]
    inputs = [(STRIDES | FAULTS)[change](x) if change else x for x, change in zip(inputs, changes, strict=True)]
    may_refuse = FAULTS.keys() & set(changes) or (name == "rounding" and changes[0])
    found = None
    with contextlib.suppress(ValueError if may_refuse else ()):
        found = kernel(*inputs)
    if found is not None and name != "rounding":
        torch.testing.assert_close(found, plain(*(x.float() for x in inputs)), atol=1e-4, rtol=1e-4)
    elif found is not None and not any(changes):
        assert (found == plain(*inputs)).float().mean() > 0.9


@given(
    array=st.sampled_from(["slots", "ends", "fresh"]),
    index=st.integers(0, 4),
    value=st.sampled_from([-(1 << 40), -2, -1, 1 << 20, 1 << 40]),
)
def test_an_index_out_of_bounds_reaches_no_attention_kernel(array, index, value):
    spoiled = np.array(getattr(TREE if array == "fresh" else TREE.layout, array))
    spoiled[index] = value
    batch = (
        replace(TREE, fresh=spoiled)
        if array == "fresh"
        else replace(TREE, layout=replace(TREE.layout, **{array: spoiled}))
    )
    for attention in (CpuAttention, KernelAttention(Heads(4, 2, 16, torch.float32), CPU)):
        with pytest.raises((ValueError, IndexError)):
            attention(batch)(torch.ones(5, 4, 16), torch.ones(5, 2, 16), torch.ones(5, 2, 16), 0.2, None)


@pytest.mark.parametrize(
    "weight",
    [
        replace(FP4, scale=FP4.scale[1:]),
        replace(FP4, scale=FP4.scale.float()),
        replace(FP4, packed=FP4.packed[:, :8]),
        replace(FP4, packed=FP4.packed.short()),
        FP4Weight(FP4.packed[:, :4], FP4.scale[:, :0], FP4.global_scale),
    ],
)
def test_fp4_tensors_that_do_not_belong_together_are_refused(weight):
    for layer in (CpuFP4Linear, TritonFP4Linear):
        with pytest.raises(ValueError, match="A kernel cannot take"):
            layer([weight], None, False)


def test_a_layer_that_was_cast_or_a_gpu_launch_of_the_wrong_shape_is_refused():
    x = torch.ones(3, 32)
    for launch in (
        lambda: CpuFP4Linear([FP4], None, False).bfloat16()(x),
        lambda: TritonFP4Linear([FP4], None, False)(torch.ones(2, 16)),
        lambda: layers.add_norm(x, x[1:], None, x[0], 1e-6),
        lambda: layers.add_norm(x, None, None, x[0, :16], 1e-6),
        lambda: layers.gated(x, x[:, :16], False),
    ):
        with pytest.raises(ValueError, match="A kernel cannot take"):
            launch()


def test_a_packed_layer_shows_its_weights_to_a_model_that_reads_them():
    layer = CpuFP4Linear([FP4], torch.ones(20), False)
    assert (layer.weight.shape, layer.weight.dtype, layer.bias.tolist()) == ((20, 32), torch.float32, [1] * 20)
    torch.testing.assert_close(layer.weight @ torch.eye(32), FP4.expand())
    torch.testing.assert_close(layer.weight.T, FP4.expand().T)
