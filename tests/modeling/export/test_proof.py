"""The proof against a model's own library: it passes what is right, and catches what is broken on purpose."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from safetensors.torch import load_file

from conf.errors import CheckError, InputError
from conf.load import load
from conf.schema import QuantSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.chat.render import Renderer
from modeling.kinds.decision.readout import ReadoutPrompt
from modeling.kinds.lookup import kind_named, load_model, uncached
from modeling.kinds.samples import Samples, shipped_samples
from modeling.network import adapter
from modeling.network.inference import Inference
from quant.cpu.linear import CpuFP4Linear, CpuLinear
from quant.layers import StoredFP4
from tests.support import tiny
from train.run.audit import audit
from train.run.folder import RunFolder

PATH = tuple(range(5, 30))
NO_GATE = QuantSettings(min_agreement=0, max_kl=100, method="nearest", max_dense_share=0)


def export(folder, kind="chat"):
    samples = shipped_samples(kind)
    return Export(open_source(folder), kind, Samples(samples.calibration[:4], samples.validation[:2]))


@torch.no_grad()
def our_logits(folder):
    model = load_model(open_source(folder), "chat", uncached("fp32"), CpuBackend())
    return model.head(model.backbone([PATH]).states)


@torch.no_grad()
def library_logits(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    return model(torch.tensor([PATH])).logits[0]


def spoil(monkeypatch, owner, name):
    """Makes a method's result a little wrong, in a way that no scaling takes back."""
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (out := right(*args)) + 0.3 * out.roll(1, -1))


@pytest.mark.parametrize("family", ["hyperclovax", "gemma2"])
@torch.no_grad()
def test_a_family_that_scales_or_caps_its_logits_gives_transformers_own(tmp_path, family):
    expected = library_logits(base := tiny.save(tmp_path, family))
    assert tiny.relative_error(our_logits(base), expected) < 1e-4
    model = load_model(open_source(base), "decision", uncached("fp32"), CpuBackend())
    torch.testing.assert_close(
        model.head(model.backbone, [ReadoutPrompt(PATH, "", (7, 9))])[0][0], expected[-1, [7, 9]]
    )


@pytest.mark.parametrize("kind", ["chat", "decision"])
def test_a_broken_matmul_sends_the_model_down_the_plain_path(base, tmp_path, monkeypatch, caplog, kind):
    assert export(base, kind).to_bf16(tmp_path / "sound").plain_because is None
    spoil(monkeypatch, CpuLinear, "multiply")
    proof = export(base, kind).to_bf16(tmp_path / "out")
    assert "differs from its own library" in proof.plain_because
    assert "takes the slower plain path" in caplog.text
    assert check_reload(tmp_path / "out", "fp32") < 1e-6
    assert open_source(tmp_path / "out").is_plain
    monkeypatch.undo()
    assert export(tmp_path / "out", kind).to_bf16(tmp_path / "mended").plain_because is None


def test_a_fault_in_decoding_alone_is_caught_and_the_plain_path_generates_as_transformers(base, tmp_path, monkeypatch):
    spoil(monkeypatch, Inference, "decode")
    assert export(base).to_bf16(tmp_path / "out").plain_because
    model = kind_named("chat").serve(open_source(tmp_path / "out"), load(None, ["chat.cache_mb=8"]), CpuBackend())
    [done] = model.generate([model.encode({"prompt": list(PATH), "temperature": 0, "max_tokens": 8})])
    library = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    assert list(done.replies[0].path) == library.generate(torch.tensor([PATH]), max_new_tokens=8)[0].tolist()


def test_a_fault_in_the_fp4_kernel_alone_is_caught(base, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuFP4Linear, "multiply", lambda *args: 1.3 * CpuLinear.multiply(*args), raising=False)
    assert export(base).to_fp4(tmp_path / "out", NO_GATE).proof.plain_because
    expanding = transformers.CompressedTensorsConfig(dequantize=True)
    expected = library_logits(tmp_path / "out", quantization_config=expanding)
    assert tiny.relative_error(our_logits(tmp_path / "out"), expected) < 0.02


def test_a_wrong_merge_or_rendering_is_refused_and_leaves_nothing(base, tmp_path, monkeypatch):
    tiny.save_adapter(tmp_path / "adapter", base)
    monkeypatch.setattr(adapter, "merged", lambda model, folder: model)
    with pytest.raises(CheckError, match="even without Seatrial's shortcuts it differs from its own library by"):
        export(tmp_path / "adapter").to_bf16(tmp_path / "out")
    right = Renderer.tokens
    monkeypatch.setattr(Renderer, "tokens", lambda *args: (0, *right(*args)))
    with pytest.raises(CheckError, match="other tokens than transformers"):
        export(base).to_bf16(tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("recipe", ["sft", "decision", "reward"])
def test_training_with_a_broken_shortcut_takes_the_plain_path_and_passes_its_audit(
    start_loop, tmp_path, monkeypatch, recipe
):
    spoil(monkeypatch, CpuLinear, "multiply")
    start_loop(tmp_path / "run", "train.lr=1e-2", recipe=recipe).train({"worker": "w"})
    assert open_source(tmp_path / "run").is_plain
    assert check_reload(tmp_path / "run/model", "fp32") < 1e-5
    assert not [problem for problem in audit(RunFolder(str(tmp_path / "run"))).problems if "schedule" in problem]


def test_a_model_that_reads_later_tokens_cannot_chat(tmp_path):
    with pytest.raises(InputError, match="reads later tokens too"):
        export(tiny.save(tmp_path / "base", "bert")).to_bf16(tmp_path / "out")


def test_a_reward_run_exports_to_a_classifier_with_its_scores(start_loop, tmp_path):
    start_loop(tmp_path / "run", "train.lr=1e-2", recipe="reward").train({"worker": "w"})
    export(tmp_path / "run", "reward").to_bf16(tmp_path / "out")
    library = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out", dtype=torch.float32)
    ours = load_model(open_source(tmp_path / "run"), "reward", uncached("fp32"), CpuBackend())
    assert library(torch.tensor([PATH])).logits.item() == pytest.approx(ours([PATH]).item(), rel=0.05, abs=0.002)
    assert abs(ours([PATH]).item()) > 0.005


def test_experts_are_stored_one_by_one_and_stay_packed(tmp_path):
    """The oracle unpacks them with compressed-tensors, and lets transformers stack them."""
    report = export(tiny.save(tmp_path / "base", "qwen3_moe")).to_fp4(fp4 := tmp_path / "fp4", NO_GATE)
    tensors = load_file(fp4 / "model.safetensors")
    expert = "model.layers.1.mlp.experts.3"
    assert tensors[f"{expert}.gate_proj.weight_global_scale"] == tensors[f"{expert}.up_proj.weight_global_scale"]
    assert "model.layers.0.mlp.gate" in json.loads((fp4 / "config.json").read_text())["quantization_config"]["ignore"]
    for layer in [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]:
        packed, scale, divisor = (tensors.pop(f"{layer}.weight_{x}") for x in ("packed", "scale", "global_scale"))
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        tensors[f"{layer}.weight"] = values * (scale.float() / divisor).repeat_interleave(16, 1)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "base")
    library = transformers.Qwen3MoeForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32
    )
    assert tiny.relative_error(our_logits(fp4), library(torch.tensor([PATH])).logits[0]) < 1e-4
    stored = kind_named("chat").stored(open_source(fp4))
    assert isinstance(stored.get_submodule(f"{expert}.down_proj"), StoredFP4)
    assert (report.proof.plain_because, report.quantization.dense_layers) == (None, {})


def test_an_fp4_folder_with_rotations_is_refused(base, tmp_path):
    export(base).to_fp4(fp4 := tmp_path / "fp4", NO_GATE)
    (fp4 / "seatrial.json").unlink()
    config = json.loads((fp4 / "config.json").read_text())
    config["quantization_config"]["transform_config"] = {"config_groups": {"R1": {"type": "hadamard"}}}
    (fp4 / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="transform_config"):
        our_logits(fp4)
