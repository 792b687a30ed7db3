"""The GPU paths in Triton's interpreter, whose `tl.dot` is right for FP32 and FP16 and wrong for BF16."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from conf.schema import EngineSettings
from modeling.backbone import Backbone
from modeling.gpu.attention import KernelAttention
from modeling.gpu.graphs import Bucket, padded
from modeling.tree import pack
from quant.gpu.linear import TritonFP4Linear
from quant.nvfp4 import round_to_nearest
from tests import tiny
from tests.test_cpu_kernels import every_scale_and_code
from tests.test_nvfp4 import library_decode
from tests.test_tree import CPU, branching_paths


def test_expanding_every_code_under_every_scale_byte_is_exact():
    weight = every_scale_and_code()
    assert torch.equal(TritonFP4Linear([weight], None, False).expand(torch.float32), library_decode(weight))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 40, 48), (17, 72, 1040), (70, 40, 144)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_products_match_the_reference(fused, m, n, k, dtype, tolerance):
    torch.manual_seed(0)
    halves = [round_to_nearest(torch.randn(8, k)), round_to_nearest(2 * torch.randn(n - 8, k))]
    bias, x = torch.randn(n), torch.randn(1, m, k).to(dtype)
    expected = x.float() @ torch.cat([library_decode(half) for half in halves]).T + bias
    assert tiny.relative_error(TritonFP4Linear(halves, bias, fused)(x).float(), expected) < tolerance


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@torch.no_grad()
def test_the_attention_kernel_gives_the_plain_forward_with_and_without_cached_prefixes(family):
    backbone, paths = Backbone(tiny.model(family).get_decoder(), CPU), branching_paths()
    backbone._attention = KernelAttention
    backbone.accelerate(EngineSettings())
    backbone(paths[2:3])
    hidden = backbone(paths)
    for path, row in zip(paths, hidden.rows, strict=True):
        expected = tiny.model(family).get_decoder()(torch.tensor([path])).last_hidden_state[0]
        assert tiny.relative_error(hidden.states[row], expected) < 1e-5


@torch.no_grad()
def test_a_graph_bucket_takes_any_smaller_tree():
    backbone = Backbone(tiny.model().get_decoder(), CPU)
    bucket = Bucket(padded(pack([(3, 4)]), 96), backbone._decode, CPU)
    paths = [tuple(range(2, 70)), (2, 3, 9, 9), (7,)]
    bucket.load(padded(tree := pack(paths), 96))
    np.testing.assert_allclose(bucket.compute()[: len(tree)], backbone(paths).states, atol=1e-4)


@pytest.mark.slow
def test_the_kernels_compile_to_tensor_core_code_for_each_gpu(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    found = json.loads(subprocess.check_output([sys.executable, "-m", "tests.compile_kernels"], env=environment))
    assert len(found) == 9
    for kernel in ("fused_kernel", "tree_attention_kernel"):
        for target, instruction in {"sm_90": "wgmma", "sm_120": "mma.sync", "gfx950": "mfma"}.items():
            assert instruction in found[f"{kernel}/{target}"]
