import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from conf.errors import InputError
from conf.load import load
from conf.schema import QuantSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.lookup import load_model, outputs, uncached
from modeling.kinds.request import TooLongError
from modeling.kinds.samples import read_samples
from modeling.tree.packing import length_groups
from tests.support import tiny
from train.loop.step import Loop
from train.recipes.decision.defaults import defaults_for
from train.run.folder import RunFolder
from train.run.plan import Plan, prepare_run


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("bert"))


def loaded(folder):
    return load_model(open_source(folder), "decision", uncached("fp32"))


@pytest.mark.parametrize("family", ["roberta", "mpnet", "modernbert"])
def test_an_encoder_is_trained_quantised_and_read_as_transformers_reads_it(start_loop, tmp_path, family):
    base = tiny.save_encoder(tmp_path / "base", family)
    start_loop(tmp_path / "run", f"model.base={base}").train({"worker": "w"})
    folder = tmp_path / "run/model"
    assert check_reload(folder, "fp32") < 1e-5
    export = Export(open_source(folder), "decision", read_samples(folder, "decision"))
    report = export.to_fp4(fp4 := tmp_path / "fp4", QuantSettings("gptq", 256, min_agreement=0))
    assert (report.proof.plain_because, report.fidelity.kl < 0.1) == (None, True)
    expanding = transformers.CompressedTensorsConfig(dequantize=True)
    stock, model = transformers.AutoModel.from_pretrained(fp4, quantization_config=expanding).float(), loaded(fp4)
    paths = [model.encode(request).state.path for request in tiny.REQUESTS[:9]]
    with torch.no_grad():
        hidden = model.backbone(paths)
        for path, row in zip(paths, hidden.rows, strict=True):
            assert tiny.relative_error(hidden.states[row], stock(torch.tensor([path])).last_hidden_state[0]) < 0.01


def test_an_encoder_learns_several_questions_and_reads_their_state_once(start_loop, bert, tmp_path):
    data = tiny.write_rows(tmp_path / "all.jsonl", tiny.TICKETS)
    settings = f"model.base={bert}", f"data.train={data}", "train.steps=100", "train.batch_size=16", "train.lr=5e-3"
    start_loop(tmp_path / "run", *settings).train({"worker": "w"})
    metrics = RunFolder(str(tmp_path / "run")).read("result.json")["metrics"]
    assert metrics["accuracy"] > metrics["baseline"] + 0.1
    model = loaded(tmp_path / "run")
    encoded, alone = model.encode(tiny.REQUESTS[0]), outputs(model, tiny.REQUESTS[:1])
    assert {path for prompt in encoded.prompts for path in prompt.paths} == {encoded.state.path}
    assert torch.allclose(torch.cat(alone), torch.cat(outputs(model, tiny.REQUESTS[:20])[:3]), atol=1e-5)
    with pytest.raises(TooLongError, match="254"):
        model.encode({"state": "word " * 300})


@pytest.mark.parametrize(
    ("recipe", "setting", "message"),
    [("decision", "model.head=readout", "model.head=joint"), ("sft", "train.steps=1", "writes no text")],
)
def test_what_an_encoder_cannot_do_is_refused(bert, recipe, setting, message):
    with pytest.raises(InputError, match=message):
        prepare_run(load(recipe, [f"model.base={bert}", setting]))


def test_an_earlier_run_on_an_encoder_goes_on_as_the_causal_model_that_it_was(start_loop, bert, tmp_path):
    start_loop(tmp_path, f"model.base={bert}")
    (run := RunFolder(str(tmp_path))).write("run.json", run.read_plan() | {"format_version": 2})
    Loop(run, Plan.from_json(run.read_plan()), tmp_path / "data", CpuBackend()).train({"worker": "w"})
    assert type(loaded(tmp_path).hf_model).__name__ == "BertLMHeadModel"
    assert check_reload(tmp_path / "model", "fp32") < 1e-5


def test_the_rate_follows_the_width_of_the_base():
    rates = [
        defaults_for(transformers.LlamaConfig(hidden_size=x, num_attention_heads=8))["train.lr"]
        for x in (64, 576, 4096)
    ]
    assert rates == [1.5e-3, 1.5e-3, 2.1e-4]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=200).map(sorted))
def test_paths_are_grouped_with_bounded_padding(lengths):
    groups = [lengths[start:stop] for start, stop in length_groups(lengths, 48)]
    assert [length for group in groups for length in group] == lengths
    assert all(len(group) * group[-1] - sum(group) <= 48 for group in groups)
