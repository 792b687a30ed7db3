"""The whole CUDA backend in Triton's interpreter, against transformers."""

import logging

import pytest
import torch
import transformers

pytest.importorskip("triton")

from benchmarks.steps import one_step
from conf.schema import ChatSettings, EngineSettings, QuantSettings
from modeling.backends.cuda import layers
from modeling.backends.cuda.attention import DecodeAttend
from modeling.backends.cuda.interpreted import InterpretedBackend
from modeling.backends.sampling import Sampling
from modeling.export.writer import Export
from modeling.families.table import FAMILIES
from modeling.folder.source import open_source
from modeling.kinds.chat.loading import load_chat
from modeling.kinds.chat.request import ChatRequest
from modeling.kinds.lookup import kind_named
from modeling.kinds.samples import Samples
from modeling.network.backbone import Backbone
from modeling.network.loading import load_network
from modeling.tree.cache import PrefixCache
from modeling.tree.packing import pack
from quant.gpu.linear import Tile, TritonFP4Linear
from tests.modeling.backends.test_cpu_layers import save_with_gains
from tests.support import tiny

EXACT = EngineSettings(activations="fp32", prefix_cache_mb=0)
CUDA_FUSED = [name for name, family in FAMILIES.items() if family.cuda_fused]
PATH = tuple(range(5, 17))


@pytest.fixture
def unchecked(monkeypatch):
    """A backend that skips the attention's own check at load, which takes seconds in the interpreter."""
    monkeypatch.setattr("modeling.backends.cuda.backend.check_attention", lambda *_, **__: 0.0)
    return InterpretedBackend()


def plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def error_of(states, hf_model, path):
    """Of the logits of the path's last tokens."""
    return tiny.relative_error(hf_model.lm_head(states), hf_model(torch.tensor([path])).logits[0, -len(states) :])


@pytest.mark.parametrize(
    "family", [name if name == "qwen3" else pytest.param(name, marks=pytest.mark.slow) for name in CUDA_FUSED]
)
@torch.no_grad()
def test_trees_cache_hits_graphs_and_eviction_give_the_logits_of_transformers(tmp_path, family, unchecked):
    hf_model = plain_model(save_with_gains(tmp_path, family))
    backbone = Backbone((ours := plain_model(tmp_path)).get_decoder(), unchecked)
    inference = backbone.inference(EXACT, cache := PrefixCache(48 * backbone.token_bytes, backbone.token_bytes))
    assert unchecked.shortcuts.report == dict.fromkeys(["attention kernel", "fused layers", "CUDA graphs"], "on")
    assert ours.config._attn_implementation != hf_model.config._attn_implementation

    def prefill(*paths):
        before, states = backbone.tokens_computed, inference.prefill(tree := pack(paths))
        assert max(error_of(states[row], hf_model, path) for row, path in zip(tree.rows, paths, strict=True)) < 1e-4
        return backbone.tokens_computed - before

    def decode(step):
        tokens = [100 + 10 * step + index for index in range(len(cursors))]
        paths[:] = [(*path, token) for path, token in zip(paths, tokens, strict=True)]
        states = inference.decode(cursors, tokens)
        assert max(error_of(state[None], hf_model, path) for state, path in zip(states, paths, strict=True)) < 1e-4

    assert prefill(PATH[:8], (*PATH[:3], 40), (50, 51)) == 11
    assert prefill(PATH[:9]) == 1
    paths, cursors = [PATH[:9], PATH[:9], (50, 51)], [*cache.follow(PATH[:9], [(), ()]), *cache.follow((50, 51), [()])]
    decode(0)
    assert prefill(tuple(range(200, 234))) == 34  # longer than any graph, and it evicts what no reply holds
    decode(1)
    assert (len(cache.find((*PATH[:3], 40))), len(cache.find(tuple(range(200, 234))))) == (3, 31)
    cache.release(cursors.pop(0))
    paths.pop(0)
    decode(2)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["fp4", "adapter", "gpt2"])
def test_a_chat_model_generates_what_transformers_does(tmp_path, base, variant, unchecked, monkeypatch):
    monkeypatch.setattr("quant.gpu.tuning.Tuner.tiles", lambda *_: {16: Tile(16, 64, 4, 1)})
    if variant == "fp4":
        samples = Samples.split([kind_named("chat").request_about("One. Two.", 0)])
        gate = QuantSettings("nearest", min_agreement=0, max_kl=99)
        Export(open_source(base), "chat", samples).to_fp4(tmp_path / "model", gate)
    elif variant == "adapter":
        tiny.save_adapter(tmp_path / "model", base)
    else:
        tiny.save(tmp_path / "model", variant)
    source = open_source(tmp_path / "model")
    model = load_chat(source, EXACT, ChatSettings(cache_mb=1), unchecked)
    [done] = model.generate([ChatRequest(PATH[:6], 4, Sampling(temperature=0), logprobs=0)])
    hf_model = kind_named("chat").dense(source).float()
    assert done.replies[0].path == tuple(hf_model.generate(torch.tensor([PATH[:6]]), max_new_tokens=4)[0].tolist())
    assert set(unchecked.shortcuts.report.values()) == {"on"}
    assert ("CUDA graphs" in unchecked.shortcuts.report) == (variant != "gpt2")
    assert any(isinstance(part, TritonFP4Linear) for part in model.hf_model.modules()) == (variant == "fp4")


def test_training_attention_gives_the_gradient_of_transformers():
    ours, hf_model, backend = tiny.model("mistral"), tiny.model("mistral"), InterpretedBackend()
    (backbone := Backbone(ours.get_decoder(), backend)).accelerate_training(EngineSettings())
    hidden = backbone(paths := [PATH, (*PATH[:4], 9, 9)])
    for path, row in zip(paths, hidden.rows, strict=True):
        hidden.states[row].sin().sum().backward(retain_graph=True)
        hf_model.get_decoder()(torch.tensor([path])).last_hidden_state.sin().sum().backward()
    gradients = [torch.cat([p.grad.flatten() for p in model.get_decoder().parameters()]) for model in (ours, hf_model)]
    assert tiny.relative_error(*gradients) < 1e-4
    assert backend.shortcuts.report == {"training attention kernel": "on"}


def fails_to_compile(*_, **__):
    raise RuntimeError("a long trace\nno C compiler")


@pytest.mark.parametrize(
    ("target", "spoiled", "name", "cause"),
    [
        ((DecodeAttend, "__call__"), lambda self, q, *_: q, "attention kernel", "it differs"),
        ((layers, "gated"), lambda gate, up, _: gate * up, "fused layers", "it differs"),
        ((layers, "add_norm"), fails_to_compile, "fused layers", "it failed with RuntimeError: no C compiler"),
        ((InterpretedBackend, "_capturing"), lambda _: lambda run: run().clone, "CUDA graphs", "it differs"),
    ],
)
@torch.no_grad()
def test_a_shortcut_that_is_wrong_is_turned_off_and_the_answer_stays_right(
    base, monkeypatch, caplog, target, spoiled, name, cause
):
    monkeypatch.setattr(*target, spoiled)
    monkeypatch.setattr(logging.getLogger("seatrial"), "propagate", True)
    backbone = load_network(open_source(base), backend := InterpretedBackend(), EXACT).backbone
    assert error_of(backbone([PATH]).states, plain_model(base), PATH) < 1e-4
    assert backend.shortcuts.report[name].startswith(f"off, because {cause}")
    assert f"The shortcut '{name}' is off" in caplog.text


def test_the_switches_override_the_checks(base, monkeypatch, unchecked):
    monkeypatch.setattr(layers, "gated", lambda gate, up, _: gate * up)
    engine = EngineSettings("fp32", prefix_cache_mb=1, tree_kernel=True, cuda_graphs=False)
    load_network(open_source(base), unchecked, engine)
    assert unchecked.shortcuts.report["fused layers"].startswith("on by its setting, although it differs")
    assert unchecked.shortcuts.report["CUDA graphs"] == "off by its setting"


@pytest.mark.parametrize("family", CUDA_FUSED)
def test_a_decode_step_of_36_layers_is_few_operations_and_copies_no_cache(family):
    operations, copied_bytes = one_step(family)
    assert 360 < len(operations) <= 450
    assert (operations.count("triton decode_kernel"), copied_bytes) == (36, 0)
