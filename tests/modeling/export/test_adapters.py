"""Adapters as PEFT writes them, unmerged and merged, against PEFT's own logits."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from conf.errors import InputError
from conf.schema import ChatSettings, EngineSettings, QuantSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.chat.loading import load_chat
from modeling.kinds.chat.request import sample_request
from modeling.kinds.samples import Samples
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

NEW = tiny.VOCABULARY + 1
BODIES = [sample_request([{"role": "user", "content": ticket["state"]}], "Yes") for ticket in tiny.TICKETS[:6]]
TARGETS = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
LORAS = {
    "rslora with patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "one layer": {"layers_to_transform": [1]},
    "replicated layers": {"layer_replication": [[0, 2], [0, 2]]},
    "saved norm": {"modules_to_save": ["input_layernorm"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved ends": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "on the head": {"target_modules": ["lm_head", "q_proj"]},
    "on both ends": {"target_modules": ["lm_head", "embed_tokens"]},
    "trainable tokens": {"trainable_token_indices": [7, 9]},
}


def save_adapter(base, out, config, vocabulary=None, **saving):
    """Returns the adapted model, with every trained tensor far from its start."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(0)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(out, **saving)
    return adapted


def export(folder):
    return Export(open_source(folder), "chat", Samples(BODIES[:4], BODIES[4:]))


@torch.no_grad()
def our_logits(folder, path):
    model = load_chat(open_source(folder), EngineSettings(activations="fp32"), ChatSettings(cache_mb=1), CpuBackend())
    return model.head(model.backbone([path]).states)


@torch.no_grad()
def assert_unmerged_and_merged_match(adapted, base, folder, path=tuple(range(5, 30)), share=1.0):
    """Holds for that `share` of the tokens."""
    expected = adapted(input_ids=torch.tensor([path])).logits[0]
    merged = folder.parent / "merged"
    assert export(folder).to_bf16(merged).plain_because is None
    library = transformers.AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)
    for found in (our_logits(folder, path), our_logits(merged, path), library(torch.tensor([path])).logits[0]):
        assert (found - expected).abs().amax(1).quantile(share) < 0.03 * expected.abs().max()
    if expected.shape[1] == tiny.VOCABULARY:
        assert (our_logits(base, path) - expected).abs().max() > 0.08 * expected.abs().max()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", LORAS)
def test_each_form_of_lora_gives_pefts_logits(tmp_path, name, tied):
    base = tiny.save(tmp_path / "base", tie_word_embeddings=tied)
    adapted = save_adapter(base, tmp_path / "adapter", peft.LoraConfig(r=4, **TARGETS | LORAS[name]))
    assert_unmerged_and_merged_match(adapted, base, tmp_path / "adapter")


@pytest.mark.parametrize("options", [{"lora_bias": True}, {"bias": "all"}, {"bias": "lora_only"}], ids=str)
def test_trained_biases_count(tmp_path, options):
    base = tiny.save(tmp_path / "base", attention_bias=True, mlp_bias=True)
    adapted = save_adapter(base, tmp_path / "adapter", peft.LoraConfig(r=4, **TARGETS, **options))
    assert_unmerged_and_merged_match(adapted, base, tmp_path / "adapter")


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"trainable_token_indices": [NEW]}, LORAS["saved ends"], LORAS["on both ends"]],
    ids=["frozen", "trainable", "saved", "adapted"],
)
def test_an_adapter_that_grew_the_vocabulary_gives_pefts_logits(tmp_path, options, tied):
    base = tiny.save(tmp_path / "base", tie_word_embeddings=tied)
    adapted = save_adapter(base, tmp_path / "adapter", peft.LoraConfig(r=4, **TARGETS | options), NEW + 1)
    assert_unmerged_and_merged_match(adapted, base, tmp_path / "adapter", (5, NEW, 6, 7, NEW - 1, 8))


def test_new_tokens_that_are_all_trained_need_no_saved_embeddings_and_others_do(base, tmp_path):
    config = peft.LoraConfig(r=4, **TARGETS, trainable_token_indices=[NEW - 1, NEW])
    adapted = save_adapter(base, tmp_path / "adapter", config, NEW + 1, save_embedding_layers=False)
    assert_unmerged_and_merged_match(adapted, base, tmp_path / "adapter", (5, NEW, 6))
    config.trainable_token_indices = [NEW]
    save_adapter(base, tmp_path / "lacking", config, NEW + 1, save_embedding_layers=False)
    with pytest.raises(InputError, match="2 more tokens than its base.*save_embedding_layers=True"):
        our_logits(tmp_path / "lacking", (5,))


def test_an_adapter_on_experts_gives_pefts_logits(tmp_path):
    base = tiny.save(tmp_path / "base", "qwen3_moe")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    adapted = save_adapter(base, tmp_path / "adapter", config)
    assert_unmerged_and_merged_match(adapted, base, tmp_path / "adapter", share=0.3)  # rounding reroutes a token


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(),
        peft.LoHaConfig(r=4, **TARGETS),
        peft.LoKrConfig(r=4, **TARGETS),
        peft.VeraConfig(r=8, d_initial=1.0),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods_that_live_in_the_layers_work(base, tmp_path, config):
    assert_unmerged_and_merged_match(save_adapter(base, tmp_path / "adapter", config), base, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (peft.LoraConfig(init_lora_weights="pissa_niter_4"), "pissa_niter_4, so the base .* cannot be rebuilt"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "alora_invocation_tokens"),
    ],
)
def test_what_cannot_be_repeated_is_refused_by_name(base, tmp_path, config, named):
    save_adapter(base, tmp_path / "adapter", config)
    with pytest.raises(InputError, match=named):
        export(tmp_path / "adapter").to_bf16(tmp_path / "merged")
    with pytest.raises(InputError, match=named):
        our_logits(tmp_path / "adapter", (5,))


def test_a_tensor_with_no_place_or_an_unknown_method_is_an_error(base, tmp_path):
    save_adapter(base, tmp_path, peft.LoraConfig())
    tensors = load_file(weights := tmp_path / "adapter_model.safetensors")
    save_file(tensors | {"base_model.model.model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(8, 64)}, weights)
    with pytest.raises(InputError, match="has no place for 1 tensors"):
        our_logits(tmp_path, (5,))
    (path := tmp_path / "adapter_config.json").write_text(
        json.dumps(json.loads(path.read_text()) | {"peft_type": "NEW"})
    )
    with pytest.raises(InputError, match="does not load.*NEW"):
        our_logits(tmp_path, (5,))


def test_dora_on_an_fp4_base_gives_pefts_logits(base, tmp_path):
    export(base).to_fp4(fp4 := tmp_path / "fp4", QuantSettings(min_agreement=0, max_kl=100, method="nearest"))
    export(fp4).to_bf16(expanded := tmp_path / "expanded")
    adapted = save_adapter(expanded, tmp_path / "adapter", peft.LoraConfig(r=4, use_dora=True))
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(fp4)}))
    assert_unmerged_and_merged_match(adapted, fp4, tmp_path / "adapter")


def test_an_adapter_with_dora_and_new_tokens_can_be_trained_further(start_loop, base, tmp_path):
    config = peft.LoraConfig(r=4, use_dora=True, trainable_token_indices=[NEW])
    save_adapter(base, tmp_path / "adapter", config, NEW + 1)
    start_loop(tmp_path / "run", f"model.base={tmp_path / 'adapter'}", recipe="sft").train({"worker": "w"})
    assert check_reload(tmp_path / "run/model", "fp32") < 1e-5
    assert not torch.allclose(our_logits(tmp_path / "run/model", (NEW,)), our_logits(tmp_path / "adapter", (NEW,)))
