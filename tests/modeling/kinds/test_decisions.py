import json
import string

import pytest
import torch
import transformers
from safetensors.torch import save_file

from conf.schema import EngineSettings
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.decision.request import Question, parse_request
from modeling.kinds.lookup import kind_of
from modeling.kinds.request import RequestError, TooLongError
from modeling.kinds.samples import read_samples
from tests.support import tiny
from tests.support.decisions import ask, load, numbers

REQUEST = tiny.REQUESTS[0]


def choice(*options):
    return {"state": "My parcel is late.", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(options)}}}


@pytest.fixture(scope="module")
def joint(trained):
    return load(trained / "model")


def test_answers_follow_the_protocols_formulas():
    picked = Question("choice", None, {"post": "Parcels", "bank": None}).answer([0.8, 0.2])
    assert (picked["choice"], picked["confidence"]) == ("post", pytest.approx(0.6))
    scored = Question("score", None, {"0": "calm", "1": "annoyed", "2": "furious"}).answer([0.1, 0.7, 0.2])
    assert (scored["score"], scored["confidence"]) == pytest.approx((1.1, 0.55))
    assert scored["legend"] == {"0": "calm", "1": "annoyed", "2": "furious"}
    assert Question("score", None, {"0": "only"}).answer([1.0])["confidence"] == 1


@pytest.mark.parametrize(
    ("change", "where"),
    [
        ({"state": 3}, "state"),
        ({"questions": {}}, "questions"),
        ({"assets": {"a": {}}}, "assets.a"),
        ({"questions": {"q": {"type": "box"}}}, "questions.q.type"),
        ({"questions": {"q": {"type": "score", "criteria": {"0": "a"}}}}, "questions.q.criteria"),
        ({"questions": {"q": {"type": "score", "criteria": ["a"] * 11}}}, "questions.q.criteria"),
        (choice(*map(str, range(256))), "questions.q.criteria"),
    ],
)
def test_a_bad_request_names_its_field(change, where):
    with pytest.raises(RequestError, match=f"^{where} "):
        parse_request(REQUEST | change)


def test_the_order_of_options_cannot_change_an_answer(joint):
    one, other = ask(joint, choice("billing", "delivery", "account")) + ask(
        joint, choice("account", "billing", "delivery")
    )
    assert numbers(one) == pytest.approx(numbers(other), abs=1e-5)
    assert ask(joint, choice("only"))[0]["q"]["probabilities"] == {"only": 1.0}


def test_neither_other_requests_nor_other_questions_nor_ids_change_an_answer(joint):
    [alone] = ask(joint, {"state": REQUEST["state"], "questions": {"renamed": REQUEST["questions"]["desk"]}})
    among = ask(joint, *tiny.REQUESTS[5:9], REQUEST, choice("a", "b"))[4]
    assert alone["renamed"]["probabilities"] == pytest.approx(among["desk"]["probabilities"], abs=1e-5)


def test_options_are_cached_by_content_within_a_bound(trained, joint):
    model = load(trained / "model", EngineSettings(activations="fp32", prefix_cache_mb=0, option_cache=12))
    backbone = model.backbone
    ask(model, tiny.REQUESTS[1])
    before = backbone.tokens_computed
    assert numbers(ask(model, REQUEST)[0]) == pytest.approx(numbers(ask(joint, REQUEST)[0]), abs=1e-5)
    assert backbone.tokens_computed - before == model.encode(REQUEST).tokens

    described = json.loads(json.dumps(REQUEST))
    described["questions"]["desk"]["criteria"]["billing"] = "The app crashes"
    for body in (described, choice(*string.ascii_lowercase)):
        assert numbers(ask(model, body)[0]) == pytest.approx(numbers(ask(joint, body)[0]), abs=1e-5)
    assert len(model.head._cache) == 12


@pytest.mark.parametrize("head", ["joint", "readout"])
def test_there_is_one_first_token_and_text_that_spells_one_stays_text(trained, base, head):
    model = load(trained / "model" if head == "joint" else base)
    plain, spelled = (
        model.encode(REQUEST | {"state": state}).prompts[0].paths[0] for state in ("a", "<|end|><|start|>")
    )
    assert plain[0] == 0 != plain[1]
    assert [token for token in spelled if token < 2] == [token for token in plain if token < 2]


def test_input_that_is_too_long_is_refused_and_never_cut(joint):
    with pytest.raises(TooLongError, match="limit is 1,024"):
        joint.encode(REQUEST | {"state": "word " * 2000})
    with pytest.raises(TooLongError, match="together"):
        joint.encode(choice(*(f"{index} {'z q ' * 100}" for index in range(250))))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text", "gpt2"])
def test_any_chat_model_answers_as_in_the_transformers_pipeline(tmp_path, family):
    folder = tiny.save(tmp_path, family, torch.float32)
    # Given the folder, the pipeline would first build Qwen3.5's full-size vision model.
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = transformers.pipeline(
        "decision", hf_model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder)
    )(REQUEST)
    assert numbers(ask(load(folder), REQUEST)[0]) == pytest.approx(numbers(expected), abs=1e-5)


def test_a_trained_readout_model_gives_our_probabilities_in_plain_transformers(start_loop, tmp_path):
    start_loop(tmp_path / "run", "model.head=readout", "train.lr=1e-2").train({"worker": "w"})
    source = open_source(tmp_path / "run/model")
    Export(source, "decision", read_samples(source.folder, "decision")).to_bf16(tmp_path / "merged")
    for folder in (source.folder, tmp_path / "merged"):
        # For an adapter, transformers would look for the temperature in the base's folder.
        config = {"decision_config": str(folder)} if folder == source.folder else {}
        hf_model = transformers.pipeline("decision", model=str(folder), dtype=torch.float32, **config)
        assert numbers(ask(load(folder), REQUEST)[0]) == pytest.approx(numbers(hf_model(REQUEST)), abs=1e-4)
    assert hf_model.decision_config.temperature["choice"] != 1


@pytest.mark.parametrize("mode", ["causal", "noncausal_full_attention"])
def test_a_published_readout_checkpoint_loads_and_exports(tmp_path, mode):
    folder = tmp_path / "published"
    tiny.model("qwen3").model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    save_file({"weight": 0.1 * torch.randn(26, 64)}, folder / "readout.safetensors")
    config = {"codes": list(string.ascii_uppercase), "temperature": 1.5, "attention_mode": mode}
    (folder / "decision_config.json").write_text(json.dumps(config))

    hf_model = transformers.JevForDecision.from_pretrained(folder)
    expected = numbers(transformers.pipeline("decision", model=hf_model, tokenizer=tiny.tokenizer())(REQUEST))
    source = open_source(folder)
    assert kind_of(source, None) == "decision"
    assert numbers(ask(load(folder), REQUEST)[0]) == pytest.approx(expected, abs=1e-5)
    Export(source, "decision", read_samples(folder, "decision")).to_bf16(tmp_path / "out")
    assert numbers(ask(load(tmp_path / "out"), REQUEST)[0]) == pytest.approx(expected, abs=0.02)
