import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.schema import EngineSettings
from modeling.backends.cpu import functions
from modeling.backends.cpu.attention import CpuAttention
from modeling.backends.cpu.backend import CpuBackend
from modeling.families.table import FAMILIES
from modeling.folder.source import open_source
from modeling.network.loading import load_network
from modeling.tree.attention import TiledAttention
from modeling.tree.batch import Batch
from modeling.tree.packing import pack
from quant.cpu import jit
from quant.cpu.jit import supported_isas
from tests.support import tiny
from tests.train.loop.test_training import gradient

CPU = CpuBackend()
CPU_FUSED = [name for name, family in FAMILIES.items() if family.cpu_fused]


def save_with_gains(folder, family, **changes):
    model = tiny.model(family, **changes)
    for parameter in model.parameters():  # gains start at 1 and biases at 0, which would hide their absence
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.dim() == 1)
    model.bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def bushy_paths(seed):
    random = np.random.default_rng(seed)
    trunk = tuple(random.integers(100, size=150).tolist())
    return [trunk[: random.integers(150)] + tuple(random.integers(100, size=n).tolist()) for n in (1, 70, 3, 20, 9)]


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), [(9, 3, 64, None), (2, 2, 8, 5), (20, 1, 24, 100)])
def test_the_attention_kernel_matches_torch_for_any_fresh_tokens_and_slots(isa, heads, kv_heads, dim, window):
    tree, random = pack(bushy_paths(0)), np.random.default_rng(1)
    slots = random.permutation(2 * len(tree))[: len(tree)]
    torch.manual_seed(0)
    k, v = 3 * torch.randn(2, 2 * len(tree), kv_heads, dim)
    for count in (1, 7, len(tree)):
        fresh = np.sort(random.permutation(len(tree))[:count])
        q = torch.randn(count, heads + 1, dim)[:, 1:]
        expected = TiledAttention(Batch.of(tree, fresh, slots), CPU.device)(q, k, v, 0.3, window)
        found = CpuAttention(Batch.of(tree, fresh, slots), isa)(q, k, v, 0.3, window)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_swiglu_holds_at_any_size_of_input():
    gate = torch.cat([torch.linspace(-100, 100, 4092), torch.tensor([0, -1e30, 1e30, 1e-30])])
    found = functions.swiglu(gate[None], torch.ones(1, 4096))[0]
    torch.testing.assert_close(found, torch.nn.functional.silu(gate), rtol=1e-6, atol=1e-20)


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.trees])
def test_a_loaded_network_gives_the_plain_forward(tmp_path, family):
    hf_model = AutoModelForCausalLM.from_pretrained(
        save_with_gains(tmp_path, family), dtype=torch.float32
    ).get_decoder()
    backbone = load_network(open_source(tmp_path), CPU, EngineSettings(activations="fp32", prefix_cache_mb=1)).backbone
    fused = [
        module for module in backbone.modules() if "DecoderLayer" in type(module).__name__ and "forward" in vars(module)
    ]
    assert len(fused) == 2 * (family in CPU_FUSED)
    with torch.no_grad():
        for paths in (bushy_paths(2)[:3], bushy_paths(2)):  # the second time, most is cached
            hidden = backbone(paths)
            for path, row in zip(paths, hidden.rows, strict=True):
                expected = hf_model(torch.tensor([path])).last_hidden_state[0]
                assert tiny.relative_error(hidden.states[row], expected) < (5e-3 if "gemma" in family else 1e-5)


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("family", CPU_FUSED)
def test_the_stack_gives_the_bits_of_its_layers(tmp_path, monkeypatch, family, openmp):
    if not openmp:
        with monkeypatch.context() as without:
            without.setattr("ctypes.CDLL", lambda _: None)
            pool = jit.launcher.__wrapped__()
        monkeypatch.setattr("quant.cpu.program.launcher", lambda: pool)
    source = open_source(save_with_gains(tmp_path, family, hidden_size=80))  # its matmuls are padded
    backends = [CpuBackend(), CpuBackend()]
    backends[1].stack = lambda *_: None  # both have a cache, since other fresh tokens would round attention otherwise
    stacked, layered = (load_network(source, b, EngineSettings(prefix_cache_mb=1)).backbone for b in backends)
    with torch.no_grad():
        for paths in (bushy_paths(2), [(*path, 5) for path in bushy_paths(2)]):
            assert torch.equal(stacked(paths).states, layered(paths).states)
    assert backends[0].shortcuts.report["native stack"] == "on"


@pytest.mark.parametrize("family", CPU_FUSED)
def test_training_through_the_kernels_gives_the_plain_gradient(start_loop, tmp_path, family):
    base = save_with_gains(tmp_path / "base", family)
    gradients = []
    for schedule in ("prefix", "plain"):
        loop = start_loop(tmp_path / schedule, f"model.base={base}", f"train.schedule={schedule}")
        gradients.append(gradient(loop))
        assert loop.backend.shortcuts.report == ({"fused layers": "on"} if schedule == "prefix" else {})
    assert tiny.relative_error(*gradients) < 1e-5
