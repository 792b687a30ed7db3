import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from conf.errors import CheckError, InputError
from conf.schema import QuantSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.agreement import Agreement
from modeling.kinds.lookup import load_model, outputs, uncached
from modeling.kinds.samples import Samples
from modeling.network.loading import load_network
from tests.support import tiny

PATH = tuple(range(5, 45))
SAMPLES = Samples(tiny.REQUESTS[:24], tiny.REQUESTS[24:48])
NO_GATE = {"min_agreement": 0, "max_kl": 100}


def export(folder):
    return Export(open_source(folder), "decision", SAMPLES)


def fp4(folder, out, **settings):
    return export(folder).to_fp4(out, QuantSettings(**NO_GATE | settings)).to_json()


@torch.no_grad()
def our_logits(folder):
    network = load_network(open_source(folder), CpuBackend(), uncached("fp32"))
    return network.backbone([PATH]).states @ network.hf_model.get_output_embeddings().weight.float().T


@torch.no_grad()
def hf_logits(model):
    return model(torch.tensor([PATH])).logits[0].float()


def answers(folder):
    return outputs(load_model(open_source(folder), "decision", uncached()), SAMPLES.validation)


def foreign_adapter(base, out, **config):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=1, init_lora_weights=False, **config))
    adapted.save_pretrained(out)
    return hf_logits(adapted)


@pytest.fixture(scope="module")
def fp4_base(base, tmp_path_factory):
    fp4(base, out := tmp_path_factory.mktemp("fp4") / "model")
    return out


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5_text", "gemma3_text"])
def test_plain_transformers_loads_our_fp4_folder_with_our_logits(tmp_path, family):
    fp4(dense := tiny.save(tmp_path / "dense", family), tmp_path / "fp4", method="gptq")
    hf_model = hf_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp4"))
    assert tiny.relative_error(our_logits(tmp_path / "fp4"), hf_model) < 0.02
    assert tiny.relative_error(our_logits(dense), hf_model) > 0.04  # so the first check can tell them apart
    assert check_reload(tmp_path / "fp4", "fp32") < 1e-6


def test_gpt2_with_its_transposed_layers_quantises(tmp_path):
    fp4(dense := tiny.save(tmp_path / "dense", "gpt2"), tmp_path / "fp4")
    assert 0.01 < tiny.relative_error(our_logits(tmp_path / "fp4"), our_logits(dense)) < 0.3


def test_gptq_is_kept_only_if_it_lowers_held_out_kl(trained, tmp_path):
    report = fp4(trained / "model", tmp_path / "auto")
    assert report["method"] == min(["gptq", "search"], key=report["held_out_error"].get)
    assert report["kl"] < fp4(trained / "model", tmp_path / "nearest", method="nearest")["kl"]


def test_a_failed_gate_says_which_layers_to_keep_dense_and_leaves_nothing(trained, tmp_path):
    with pytest.raises(
        CheckError, match=r"KL > quant.max_kl=1e-09.*quant.keep_dense=\[model.layers.\d,model.layers.\d\]"
    ):
        fp4(trained / "model", tmp_path / "out", max_kl=1e-9)
    assert not list(tmp_path.glob("*out*"))
    assert len(fp4(trained / "model", tmp_path / "out", keep_dense=["model.layers.0"])["dense_layers"]) == 7
    assert {"model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight_packed"} < set(
        load_file(tmp_path / "out/model.safetensors")
    )


def test_folders_from_other_tools_load(fp4_base, tmp_path):
    """Model Optimizer's names and its factor, and a global scale that differs between gate and up."""
    folder = shutil.copytree(fp4_base, tmp_path / "other", ignore=shutil.ignore_patterns("seatrial.json"))
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith("weight_global_scale"):
            factor = {"up_proj": 2, "down_proj": 0.5}.get(name.split(".")[-2], 1)  # the product stays the same
            tensors[name.replace("weight_global_scale", "weight_scale_2")] = (factor / tensor).reshape(())
        else:
            tensors[name.replace("weight_packed", "weight")] = tensor
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (folder / "config.json").write_text(json.dumps(config))
    assert tiny.relative_error(our_logits(folder), our_logits(fp4_base)) < 1e-5

    config["quantization_config"] = {"quant_method": "awq"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="quantised as 'awq'"):
        our_logits(folder)


def test_a_light_tune_of_an_fp4_base_survives_in_both_precisions(start_loop, fp4_base, tmp_path):
    start_loop(tmp_path / "run", f"model.base={fp4_base}", "model.head=readout", "train.lr=3e-4").train({"worker": "w"})
    model = tmp_path / "run/model"
    assert check_reload(model, "fp32") < 1e-4
    fp4(model, tmp_path / "fp4")
    export(model).to_bf16(tmp_path / "bf16")
    gain = tiny.relative_error(our_logits(fp4_base), tuned := our_logits(model))
    assert gain > 0.01
    assert tiny.relative_error(our_logits(tmp_path / "fp4"), tuned) < 1e-5
    assert tiny.relative_error(our_logits(tmp_path / "bf16"), tuned) < gain / 3


def test_a_merged_tune_keeps_its_gain_over_the_base_in_fp4(trained, tmp_path):
    fp4(trained / "model", tmp_path / "fp4")
    untuned = shutil.copytree(trained / "model", tmp_path / "untuned", ignore=shutil.ignore_patterns("seatrial.json"))
    weights = untuned / "adapter_model.safetensors"
    save_file({name: torch.zeros_like(tensor) for name, tensor in load_file(weights).items()}, weights)
    tuned = answers(trained / "model")
    assert Agreement.of(tuned, answers(tmp_path / "fp4")).kl < Agreement.of(tuned, answers(untuned)).kl / 10


def test_an_adapter_with_many_target_paths_loads(tmp_path):
    base = tiny.save(tmp_path / "base", num_hidden_layers=4)
    targets = [name for name, _ in tiny.model(num_hidden_layers=4).named_modules() if name.endswith("_proj")][1:]
    expected = foreign_adapter(base, tmp_path / "adapter", target_modules=targets)
    assert len(targets) > 20
    assert tiny.relative_error(our_logits(tmp_path / "adapter"), expected) < 1e-5


@pytest.mark.parametrize(
    "spoil", [lambda name: name.removeprefix("base_model."), lambda name: name.replace("layers.1", "layers.9")]
)
def test_an_adapter_whose_keys_do_not_fit_is_an_error(base, tmp_path, spoil):
    foreign_adapter(base, tmp_path, target_modules=["q_proj"])
    weights = tmp_path / "adapter_model.safetensors"
    save_file({spoil(name): tensor for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(InputError, match="does not fit its base: it lacks"):
        our_logits(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_on_a_tied_embedding_and_head_merge_to_the_same_logits(base, tmp_path):
    expected = foreign_adapter(base, tmp_path / "adapter", target_modules=["embed_tokens", "lm_head"])
    export(tmp_path / "adapter").to_bf16(tmp_path / "merged")
    assert tiny.relative_error(our_logits(tmp_path / "merged"), expected) < 0.02
    assert tiny.relative_error(our_logits(base), expected) > 0.2


def test_an_adapter_is_refused_on_other_weights_than_it_was_trained_on(start_loop, tmp_path):
    start_loop(tmp_path / "run", f"model.base={tiny.save(tmp_path / 'base')}").train({"worker": "w"})
    tiny.save(tmp_path / "base", seed=1)
    with pytest.raises(InputError, match="trained on other weights"):
        open_source(tmp_path / "run/model")


def test_an_altered_folder_or_a_newer_format_is_refused_by_name(fp4_base, tmp_path):
    folder = shutil.copytree(fp4_base, tmp_path / "copy")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="model.safetensors is missing or was altered"):
        open_source(folder)
    manifest = json.loads((folder / "seatrial.json").read_text())
    (folder / "seatrial.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(InputError, match="format_version 99"):
        open_source(folder)
    (folder / "seatrial.json").unlink()
    with pytest.raises(InputError, match="weights in .* do not load"):
        our_logits(folder)


def test_the_reload_check_can_fail(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    assert check_reload(folder, "fp32") < 1e-5
    manifest = json.loads((folder / "seatrial.json").read_text())
    manifest["examples"][0]["output"][0][0] += 2e-4
    (folder / "seatrial.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckError, match="0.0002 off"):
        check_reload(folder, "fp32")


def test_a_confined_model_names_nothing_outside_the_allowed_folders(base, tmp_path):
    allowed = [str(tmp_path)]
    inside = shutil.copytree(base, tmp_path / "inside")
    assert open_source(inside, allowed=allowed).folder == inside
    (tmp_path / "link").symlink_to(base)
    foreign_adapter(base, tmp_path / "adapter", target_modules=["q_proj"])
    for name in (base, tmp_path / "link", tmp_path / "adapter", f"{tmp_path}/../elsewhere"):
        with pytest.raises(InputError, match="outside the allowed folders"):
            open_source(name, allowed=allowed)
    index = {"weight_map": {"model.norm.weight": str(base / "model.safetensors")}}
    (inside / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="outside its folder"):
        open_source(inside, allowed=allowed)


def test_code_that_comes_with_a_model_is_never_run(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    hooks = {"auto_map": {"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"}}
    (folder / "config.json").write_text(json.dumps(config | hooks | {"attn_implementation": "someone/kernel"}))
    assert torch.equal(our_logits(folder), our_logits(base))
    (folder / "config.json").write_text(json.dumps(config | hooks | {"model_type": "custom"}))
    with pytest.raises(InputError, match="does not load"):
        our_logits(folder)
    assert not (tmp_path / "ran").exists()
