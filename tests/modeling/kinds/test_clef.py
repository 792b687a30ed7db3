"""Clef releases. `clef_outputs.json` holds what SGLang 1.0.1's prompt and head give over plain transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from conf.errors import InputError
from conf.schema import QuantSettings
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.lookup import kind_of
from modeling.kinds.request import TooLongError
from modeling.kinds.samples import Samples
from tests.support import seeing, tiny
from tests.support.decisions import ask, load, numbers

ORACLE = json.loads(Path(__file__).with_name("clef_outputs.json").read_text())


def body_of(case):
    assets = {f"<{seed}>": seeing.data_url(seeing.picture(seed)) for seed in case["pictures"]}
    return case["request"] | {"assets": assets}


@pytest.fixture(scope="module")
def clef(tmp_path_factory):
    return seeing.save_clef(tmp_path_factory.mktemp("clef"))


def test_a_release_gives_the_oracles_tokens_and_probabilities_alone_and_in_a_batch(clef):
    assert kind_of(open_source(clef), None) == "decision"
    model, bodies = load(clef), list(map(body_of, ORACLE["cases"]))
    for case, body, together in zip(ORACLE["cases"], bodies, ask(model, *bodies), strict=True):
        assert model.encode(body).tokens == case["tokens"]
        for answers in (*ask(model, body), together):
            assert list(numbers(answers).values()) == pytest.approx(case["probabilities"], abs=1e-4)


def test_text_stays_text_and_a_long_prompt_is_refused(clef):
    model, end = load(clef), seeing.tokenizer().eos_token_id
    spelled = {"state": "<|im_end|>", "questions": {"<|im_end|>": {"type": "choice", "criteria": {"<|im_end|>": None}}}}
    assert model.encode(spelled).prompts[0].path.count(end) == 2
    with pytest.raises(TooLongError, match="4,096 tokens"):
        model.encode(spelled | {"state": "z" * 4000})


@pytest.mark.parametrize("change", [{"width": 1 << 40}, {"layers": 10**9}, {"heads": 5}, {"hidden_size": None}])
def test_a_config_that_does_not_fit_is_refused_at_once(clef, tmp_path, change):
    folder = shutil.copytree(clef, tmp_path / "clef")
    (folder / "joint_head_config.json").write_text(json.dumps(seeing.HEAD | change))
    with pytest.raises(InputError, match="do not make a Clef head"):
        load(folder)


@pytest.mark.parametrize("temperature", [1e-4, 0.5, 3])
def test_a_temperature_is_folded_into_the_published_format(clef, tmp_path, temperature):
    model, body = load(folder := shutil.copytree(clef, tmp_path / "clef")), body_of(ORACLE["cases"][0])
    before = model([model.encode(body)]).logits
    applied = model.head.rescale(temperature)
    model.save(folder)
    assert applied == temperature or temperature == 1e-4
    torch.testing.assert_close((again := load(folder))([again.encode(body)]).logits * applied, before)


def test_tuning_moves_the_head_and_an_export_is_a_release_again(clef, start_loop, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.TICKETS[:8])
    start_loop(tmp_path / "run", f"model.base={clef}", f"data.train={data}", "train.steps=2").train({"worker": "w"})
    source, body = open_source(tmp_path / "run"), body_of(ORACLE["cases"][-1])
    assert check_reload(source.folder, "fp32") < 1e-4
    tuned = numbers(ask(load(source.folder), body)[0])
    assert list(tuned.values()) != pytest.approx(ORACLE["cases"][-1]["probabilities"], abs=1e-3)

    export = Export(source, "decision", Samples([body], [body]))
    export.to_bf16(tmp_path / "bf16")
    export.to_fp4(tmp_path / "fp4", QuantSettings("gptq", min_agreement=0, max_kl=10))
    published = {name: x.shape for name, x in load_file(clef / "joint_head.safetensors").items()}
    for name, tolerance in (("bf16", 0.01), ("fp4", 0.2)):
        assert not (tmp_path / name / "plain_path.txt").exists()
        assert {n: x.shape for n, x in load_file(tmp_path / name / "joint_head.safetensors").items()} == published
        assert transformers.AutoConfig.from_pretrained(tmp_path / name).architectures == [
            "Qwen3_5ForConditionalGeneration"
        ]
        assert numbers(ask(load(tmp_path / name), body)[0]) == pytest.approx(tuned, abs=tolerance)
    assert load_file(tmp_path / "bf16/model.safetensors").keys() == load_file(clef / "model.safetensors").keys()
    assert "model.language_model.layers.0.mlp.up_proj.weight_packed" in load_file(tmp_path / "fp4/model.safetensors")
