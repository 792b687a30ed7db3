import pytest
import torch
import transformers
from safetensors.torch import load_file

from apps.commands import distilling
from conf.errors import CheckError, InputError
from conf.load import load
from conf.schema import QuantSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.agreement import Agreement
from modeling.kinds.lookup import load_model, outputs, uncached
from modeling.kinds.samples import read_samples
from quant.learning import LearnedFP4, WeightedHessians
from quant.nvfp4 import round_to_nearest
from tests.support import tiny
from train.run.audit import audit
from train.run.folder import RunFolder

WORKER = {"worker": "w"}
SMALL = "distil.calibration_tokens=1024", "distil.text_tokens=16"
OPEN_GATE = {"min_agreement": 0, "max_kl": 1e9}


def export_of(run, kind):
    return Export(source := open_source(run), kind, read_samples(source.folder, kind))


def test_a_learned_layer_computes_with_its_codes_and_passes_the_gradient_through():
    layer = LearnedFP4(dense := torch.nn.Linear(32, 8))
    layer.begin_at(
        fp4 := round_to_nearest(dense.weight.detach()), torch.full([8], 0.5), columns := torch.linspace(0.1, 1, 32)
    )
    layer.rounds, x = True, torch.randn(5, 32)
    layer.values.data += 0.01
    found = layer(x)
    assert torch.allclose(found, x @ fp4.expand().T + dense.bias, atol=1e-6)
    found.sum().backward()
    step = (fp4.scale.float() / fp4.global_scale).median()
    assert torch.allclose(layer.values.grad, (x.sum(0) * 0.5 * step * columns).expand(8, -1), atol=1e-6)
    assert torch.equal(layer.fp4.expand(), fp4.expand())


def test_a_token_counts_by_how_much_the_outputs_depend_on_it():
    layer = LearnedFP4(torch.nn.Linear(16, 4))
    hessians, x = WeightedHessians({"only": layer}, [["only"]], CpuBackend()), torch.eye(16)[:2]
    hessians.add(lambda: layer(x) * torch.tensor([[1.0], [0.0]]), torch.Generator())
    heard, unheard = hessians.sums["only"].diagonal()[:2]
    assert heard / unheard == pytest.approx(1.05 / 0.05, rel=0.05)


@pytest.fixture(scope="module")
def distilled(start_loop, chatty, tmp_path_factory):
    settings = f"model.base={chatty}", *SMALL, "train.steps=24", "distil.calibration_tokens=4096"
    start_loop(out := tmp_path_factory.mktemp("distilled"), *settings, recipe="distil").train(WORKER)
    return out, settings


def test_a_distilled_model_is_a_plain_fp4_folder_that_is_nearer_to_its_teacher(distilled, chatty, tmp_path):
    run, export = distilled[0], export_of(chatty, "chat")
    assert (audit(RunFolder(str(run))).problems, check_reload(run / "model", "fp32") < 1e-4) == ([], True)
    nearest = export.to_fp4(tmp_path / "nearest", QuantSettings("nearest", **OPEN_GATE))
    ours = export.to_fp4(fp4 := tmp_path / "fp4", QuantSettings("distil", distilled=str(run), **OPEN_GATE))
    assert ours.quantization.method == "distil"
    assert ours.fidelity.kl < 0.9 * nearest.fidelity.kl
    expanding = transformers.CompressedTensorsConfig(dequantize=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(fp4, quantization_config=expanding).float()
    model, path = load_model(open_source(run), "chat", uncached("fp32")), tuple(range(5, 25))
    with torch.no_grad():
        assert (
            tiny.relative_error(model.head(model.backbone([path]).states), stock(torch.tensor([path])).logits[0]) < 0.02
        )
    assert not list(fp4.glob("adapter*"))


def test_it_resumes_bit_for_bit_and_never_ends_worse_than_it_began(distilled, start_loop, tmp_path, monkeypatch):
    run, settings = distilled
    start_loop(tmp_path, *settings, recipe="distil").train(WORKER, pause_at=13)
    loop = start_loop(tmp_path, *settings, recipe="distil")
    monkeypatch.setattr(loop.recipe, "start", lambda: pytest.fail("it was calibrated again"))
    loop.train(WORKER)
    straight, resumed = (load_file(out / "checkpoints/step-000000024.safetensors") for out in (run, tmp_path))
    assert all(torch.equal(straight[name], resumed[name]) for name in straight)
    start_loop(tmp_path / "wild", *settings, "train.steps=3", "train.lr=5", recipe="distil").train(WORKER)
    result = RunFolder(str(tmp_path / "wild")).read("result.json")
    assert (result["length"]["kept_step"], result["metrics"]["kl"]) == (0, result["metrics"]["before"]["kl"])


def test_a_decision_model_is_distilled_on_its_own_requests_with_no_labels(start_loop, trained, tmp_path):
    start_loop(tmp_path / "run", f"model.base={trained}", *SMALL, recipe="distil-decision").train(WORKER)
    (export := export_of(trained, "decision")).to_fp4(tmp_path / "nearest", QuantSettings("nearest", **OPEN_GATE))
    teacher, ours, nearest = (
        outputs(load_model(open_source(folder), "decision", uncached()), export.samples.validation)
        for folder in (trained, tmp_path / "run", tmp_path / "nearest")
    )
    assert Agreement.of(teacher, ours).kl < 0.7 * Agreement.of(teacher, nearest).kl


def test_the_gate_offers_it_and_a_wrong_run_or_kind_is_refused(distilled, chatty, tmp_path):
    with pytest.raises(CheckError, match="quant.method=distil trains"):
        export_of(chatty, "chat").to_fp4(tmp_path / "a", QuantSettings("nearest", max_kl=0, max_dense_share=0))
    other = export_of(tiny.save(tmp_path / "other", intermediate_size=192), "chat")
    with pytest.raises(InputError, match="not an FP4 form of this model"):
        other.to_fp4(tmp_path / "b", QuantSettings("distil", distilled=str(distilled[0])))
    with pytest.raises(InputError, match="not valid for the kind image"):
        distilling.check("image", load(None, ["quant.method=distil"]))
