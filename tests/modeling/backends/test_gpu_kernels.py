"""The GPU kernels in Triton's interpreter, whose `tl.dot` is right for FP32 and FP16 and wrong for BF16."""

import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from modeling.backends.cpu.backend import CpuBackend
from modeling.backends.cuda import sampling
from modeling.backends.cuda.inputs import KernelAttention
from modeling.backends.cuda.interpreted import patch_interpreter
from modeling.backends.sampling import NOT_FINITE, Draw, Sampling
from modeling.tree.attention import Heads
from modeling.tree.batch import Batch
from modeling.tree.packing import pack
from quant.gpu.linear import Tile, TorchFP4Linear, TritonFP4Linear
from quant.gpu.tuning import Tuner
from quant.nvfp4 import round_to_nearest
from tests.modeling.tree.test_tree import branching_paths
from tests.quant.test_cpu_kernels import every_scale_and_code
from tests.quant.test_nvfp4 import library_decode
from tests.support import tiny

patch_interpreter()


def test_expanding_every_code_under_every_scale_byte_is_exact():
    weight = every_scale_and_code()
    for layer in (TritonFP4Linear([weight], None, False), TorchFP4Linear([weight], None)):
        assert torch.equal(layer.expand(torch.float32), library_decode(weight))


def joined_layer(n, k):
    torch.manual_seed(0)
    halves, bias = [round_to_nearest(torch.randn(8, k)), round_to_nearest(2 * torch.randn(n - 8, k))], torch.randn(n)
    return TritonFP4Linear(halves, bias, False), torch.cat([library_decode(half) for half in halves]), bias


@pytest.mark.parametrize("tile", [None, Tile(16, 64, 4, 1), Tile(32, 128, 4, 4)])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 40, 48), (17, 136, 1040), (40, 40, 512)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_matmuls_match_the_reference(tile, m, n, k, dtype, tolerance):
    layer, dense, bias = joined_layer(n, k)
    layer.tiles = {64: tile} if tile else {}
    x = torch.randn(1, m, k).to(dtype)
    for _ in range(2):  # a split matmul must leave its counters as it found them
        assert tiny.relative_error(layer(x).float(), x.float() @ dense.T + bias) < tolerance


def test_fp8_rounds_each_row_under_its_own_scale():
    layer, dense, bias = joined_layer(48, 272)
    layer.fp8 = True
    x = torch.randn(4, 272) * torch.tensor([[1e-3], [1], [1e4], [0]])
    found = layer(x) - bias
    assert all(1e-3 < tiny.relative_error(found[row], x[row] @ dense.T) < 0.05 for row in range(3))
    assert not found[3].any()


def test_tiles_are_timed_once_and_end_where_expanding_is_faster(home):
    layer, calls = joined_layer(40, 1024)[0], []

    def timer(work):
        calls.append(work)
        x, *tile = work.args
        return (len(x) + abs(tile[0].splits - 2) + tile[0].outputs / 64) if tile else 40

    expected = {16: Tile(16, 64, 4, 2), 32: Tile(32, 64, 4, 2)}
    assert Tuner("A GPU/1", timer).tiles(layer, torch.float16) == expected
    count = len(calls)
    assert (Tuner("A GPU/1", timer).tiles(layer, torch.float16), len(calls)) == (expected, count)
    [path] = home.glob("tuning/*/*")
    path.write_text("{cut")
    assert (Tuner("A GPU/1", timer).tiles(layer, torch.float16), len(calls)) == (expected, 2 * count)


@pytest.mark.parametrize(
    ("heads", "window"), [(Heads(4, 2, 16, torch.float32), None), (Heads(3, 1, 24, torch.float32), 70)]
)
@pytest.mark.parametrize("cached", [0, 100])
def test_tree_attention_and_its_gradients_match_a_dense_mask(heads, window, cached):
    tree = pack(branching_paths())
    fresh, slots = np.arange(cached, len(tree)), np.random.default_rng(0).permutation(len(tree) + 9)[: len(tree)]
    torch.manual_seed(0)
    sizes = (len(fresh), heads.queries), (len(tree) + 9, heads.keys), (len(tree) + 9, heads.keys)
    q, k, v = inputs = [torch.randn(*size, heads.dim, requires_grad=True) for size in sizes]
    found = KernelAttention(heads, q.device, gradients=True)(Batch.of(tree, fresh, slots))(q, k, v, 0.3, window)

    mask = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for row in tree.rows:
        for depth, token in enumerate(row):
            mask[token, row[max(0, depth + 1 - (window or len(row))) : depth + 1]] = True
    by_head = [x.transpose(0, 1) for x in (q, k[slots], v[slots])]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask[fresh], scale=0.3, enable_gqa=True)
    expected, upstream = expected.transpose(0, 1), torch.randn_like(found)
    ours, theirs = ([out, *torch.autograd.grad(out, inputs, upstream)] for out in (found, expected))
    assert max(map(tiny.relative_error, ours, theirs)) < 1e-5


def test_sampling_on_the_device_draws_what_the_cpu_draws_in_a_mixed_batch():
    grid = itertools.product((0, 0.6, 1), (0.0, 0.7, 1), (0, 5, 900), (0, 0.1), (0, 1.5))
    random = np.random.default_rng(0)
    draws = [
        Draw(Sampling(*options), Counter({3: 2, 7: 1}), random.random(), (None, 0, 3)[index % 3])
        for index, options in enumerate(grid)
    ]
    draws[1::4] = [replace(draw, bias={3: -9, 8: 2}, allowed=bytes(random.random(320) < 0.2)) for draw in draws[1::4]]
    logits = 2 * torch.randn(len(draws), 300, generator=torch.Generator().manual_seed(0))
    logits[:, 3] += 4
    logits[50, 9] = torch.nan
    for chosen in (slice(None), slice(0, 5), slice(40, 44)):  # all options; greedy alone; top-k alone
        found, expected = (sample(logits[chosen], draws[chosen]) for sample in (sampling.sample, CpuBackend().sample))
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours.token, list(dict(ours.top_logprobs))) == (theirs.token, list(dict(theirs.top_logprobs)))
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
    assert sampling.sample(logits, draws)[50].token == NOT_FINITE


@pytest.mark.slow
def test_every_kernel_compiles_for_each_gpu_and_fits_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    found = json.loads(
        subprocess.check_output([sys.executable, "-m", "tests.support.compile_kernels"], env=environment)
    )
    limits = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_120": 99, "gfx950": 160}
    assert {row["target"] for row in found} == set(limits)
    assert len({row["kernel"] for row in found}) == 11
    too_large = [row for row in found if row["shared_bytes"] > 1024 * limits[row["target"]]]
    # The tuner passes over a tile that does not fit, as the one of the most rows does not on ROCm.
    assert [row for row in too_large if row["target"] != "gfx950" or "'BLOCK_M': 128" not in row["constants"]] == []
    multiplying = [row for row in found if row["kernel"].startswith(("matmul", "tree", "decode", "query", "key"))]
    assert [row for row in multiplying if not row["tensor_cores"]] == []


@pytest.mark.slow
def test_the_gpu_benchmark_runs_every_part_in_the_interpreter():
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", "--tiny"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("== ")) == (0, 5), done.stdout + done.stderr
