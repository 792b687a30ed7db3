"""What a model says of itself counts: its `generation_config.json`, and the token that ends a turn in its template."""

import json

import pytest
import torch
import transformers

from conf.errors import InputError
from conf.load import load
from conf.schema import QuantSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.backends.cuda import sampling as cuda_sampling
from modeling.backends.sampling import Draw, Sampling
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.lookup import kind_named
from modeling.kinds.samples import Samples
from tests.support import tiny
from tests.support.submissions import submission

HI = {"messages": [{"role": "user", "content": "Hi"}]}
NO_GATE = QuantSettings(min_agreement=0, max_kl=100, method="nearest")


def with_config(folder, **values):
    (tiny.save(folder) / "generation_config.json").write_text(json.dumps(values))
    return folder


def served(folder, *overrides, settings=None):
    settings = settings or load(None, ["chat.cache_mb=8", "engine.activations=fp32", *overrides])
    return kind_named("chat").serve(open_source(folder), settings, CpuBackend())


def quantized(folder, out):
    Export(open_source(folder), "chat", Samples([HI], [HI])).to_fp4(out, NO_GATE)
    return out


def test_the_models_defaults_fill_what_neither_request_nor_settings_give(tmp_path):
    own = {"temperature": 0.1, "top_k": 20, "top_p": 0.8, "max_new_tokens": 9, "stop_strings": "END"}
    fp4 = quantized(with_config(tmp_path / "base", **own, repetition_penalty=1.1), tmp_path / "fp4")
    request = served(fp4, "chat.top_k=0").encode(HI | {"top_p": 0.5})
    assert request.sampling == Sampling(temperature=0.1, top_p=0.5, top_k=0, repetition_penalty=1.1)
    assert (request.max_tokens, request.stop) == (9, ("END",))
    assert served(fp4, "chat.stop=[]").encode(HI).stop == ()
    assert (
        served(with_config(tmp_path / "greedy", do_sample=False, temperature=0.7)).encode(HI).sampling.temperature == 0
    )
    with pytest.raises(InputError, match="generation_config.json has top_p=high"):
        served(with_config(tmp_path / "bad", top_p="high"))


def test_a_submission_of_the_first_release_keeps_its_defaults(tmp_path):
    old = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "stop": [], "max_tokens": 1024, "cache_mb": 8}
    stored = submission("old", stored_settings={f"chat.{key}": value for key, value in old.items()})
    folder = with_config(tmp_path, temperature=0.1, repetition_penalty=1.5, stop_strings=["END"])
    request = served(folder, settings=stored.settings).encode(HI)
    assert (request.sampling, request.stop) == (Sampling(), ())


def test_a_repetition_penalty_gives_transformers_tokens_on_both_backends(tmp_path):
    model = served(with_config(tmp_path, repetition_penalty=1.8, do_sample=False, max_new_tokens=20))
    library = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    [done], [without] = (model.generate([model.encode(HI | more)]) for more in ({}, {"repetition_penalty": 1}))
    expected = library.generate(torch.tensor([done.request.prompt]))[0].tolist()
    assert list(done.replies[0].path) == expected != list(without.replies[0].path)
    logits = torch.tensor([[4.0, 3.0, 0.0], [-1.0, -1.5, -3.0]])
    draws = [Draw(Sampling(0, repetition_penalty=2), {}, 0, prompt=(0,))] * 2
    assert [choice.token for choice in cuda_sampling.sample(logits, draws)] == [1, 1]


def test_every_end_token_of_the_model_ends_a_reply_in_fp4(tmp_path):
    plain = served(quantized(tiny.save(tmp_path / "plain"), tmp_path / "plain-fp4"))
    request = plain.encode(HI | {"temperature": 0, "max_tokens": 5})
    first = plain.generate([request])[0].replies[0].tokens[0]
    model = served(quantized(with_config(tmp_path / "base", eos_token_id=[1, first]), tmp_path / "fp4"))
    [reply] = model.generate([request])[0].replies
    assert (reply.tokens, reply.finish_reason) == ([first], "stop")


def test_a_reply_stops_at_the_token_that_ends_a_turn_and_the_folder_records_it(start_loop, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    tokenizer.chat_template = tiny.TEMPLATE.replace("<|end|>", "<|turn|>")
    tokenizer.save_pretrained(base := tiny.save(tmp_path / "base"))
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi" + "!" * n, "completion": "Yes"} for n in range(9)])
    settings = f"model.base={base}", f"data.train={data}", "model.full=true", "train.steps=30", "train.lr=1e-2"
    start_loop(tmp_path / "run", *settings, recipe="sft").train({"worker": "w"})
    for folder in (tmp_path / "run/model", quantized(tmp_path / "run", tmp_path / "fp4")):
        model = served(folder, "chat.temperature=0", "chat.max_tokens=12")
        for more in ({}, {"ignore_eos": True, "stop": ["<|turn|>"]}):
            [choice] = model.run([model.encode(HI | more)])[0].choices
            assert (choice.text, choice.finish_reason) == ("Yes", "stop")
        ends = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
        assert ends == [1, tokenizer.convert_tokens_to_ids("<|turn|>")]
