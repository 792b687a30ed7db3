"""The two text routes, as the unmodified `openai` client calls them."""

import json
import time

import openai
import pytest
import torch
import transformers

from conf.load import load
from conf.schema import SloSettings, StressSettings
from load_tests.report import summarise
from load_tests.runner import Target, run_locust
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.writer import Export
from modeling.folder.source import open_source, stored_source
from modeling.kinds.lookup import kind_named
from modeling.kinds.samples import read_samples
from registry.submission import Status
from serve.control.checks import Checks
from serve.policy.verdicts import Outcome, judge
from tests.support import servers, tiny
from tests.support.gateway import ChatGateway
from tests.support.protocol import checked
from train.data.chats import read_pairs
from train.data.files import DataFile

MESSAGES = [{"role": "user", "content": tiny.TICKETS[0]["state"]}]


@pytest.fixture
def chat(chatty, monkeypatch):
    monkeypatch.setattr("serve.replica.streaming.PIECE_S", 0)
    with ChatGateway(chatty / "model").serving() as gateway:
        yield gateway


def test_a_reply_is_the_same_whole_and_streamed(chat):
    whole = checked(chat.ask(logprobs=True, top_logprobs=2))
    [choice] = whole.choices
    assert ("desk will" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert all(e.top_logprobs[0].logprob == e.logprob > e.top_logprobs[1].logprob for e in choice.logprobs.content)

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = map(checked, chat.ask(stream=True, logprobs=True, stream_options=options))
    assert (counts := [chunk.usage.completion_tokens for chunk in chunks]) == sorted(set(counts))
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (whole, last)]
    assert (cached, counts[-1]) == ([0, whole.usage.prompt_tokens], whole.usage.completion_tokens)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (chunks[0].choices[0].delta.role, len(chunks) > 5) == ("assistant", True)
    again = chat.ask(messages=[*MESSAGES, choice.message, *MESSAGES], max_completion_tokens=3)
    assert (again.usage.completion_tokens, again.choices[0].finish_reason) == (3, "length")


def test_tokens_that_come_quickly_share_a_chunk_but_the_first_waits_for_none(chat, monkeypatch):
    monkeypatch.setattr("serve.replica.streaming.PIECE_S", 600)
    first, rest = (chunk.choices[0].delta.content for chunk in chat.ask(stream=True))
    assert (first, first + rest) == tuple(chat.ask(max_tokens=n).choices[0].message.content for n in (1, 200))


def test_a_seed_gives_the_same_samples_streamed_or_not(chat):
    options = {"temperature": 2, "n": 3, "seed": -7, "max_tokens": 30, "extra_body": {"top_k": 40, "min_p": 0.001}}
    texts, ends = ["", "", ""], []
    for chunk in chat.ask(stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
        if chunk.choices[0].finish_reason:
            ends.append(chunk.choices[0].index)
    assert [choice.message.content for choice in chat.ask(**options).choices] == texts
    assert (len(set(texts)), sorted(ends)) == (3, [0, 1, 2])


def test_a_stop_string_that_ends_inside_a_token_is_never_shown(chat):
    whole = chat.ask(logprobs=True).choices[0]
    assert " desk" in [entry.token for entry in whole.logprobs.content]
    stop = whole.message.content[(at := whole.message.content.index(" desk")) - 2 : at + 3]
    chunks = [chunk.choices[0] for chunk in chat.ask(stop=stop, stream=True)]
    assert "".join(chunk.delta.content for chunk in chunks) == whole.message.content[: at - 2]
    assert chunks[-1].finish_reason == "stop"


def test_completions_go_on_from_a_text_or_from_its_tokens(chat):
    prompt = chat.model.renderer.text(MESSAGES, open_reply=True)
    expected = chat.ask(max_tokens=5).choices[0].message.content
    for given in (prompt, [prompt], list(chat.model.renderer.tokens(prompt))):
        [choice] = chat.client.completions.create(
            model="bot", prompt=given, max_tokens=5, temperature=0, logprobs=1
        ).choices
        assert (choice.text, "".join(choice.logprobs.tokens)) == (expected, expected)
    chunks = chat.client.completions.create(model="bot", prompt=prompt, max_tokens=5, temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_an_echo_has_the_log_probabilities_of_transformers_for_each_of_several_prompts(chat, chatty, monkeypatch):
    monkeypatch.setattr("modeling.kinds.chat.engine.ECHO_ROWS", 7)
    reference = transformers.AutoModelForCausalLM.from_pretrained(chatty / "model", dtype=torch.float32)
    whole = chat.model.renderer.text([*MESSAGES, chat.ask().choices[0].message.to_dict()], open_reply=False)
    prompts = [list(chat.model.renderer.tokens(whole))[:end] for end in (-2, 9, 1)]  # the first ends its turn next
    for new in (0, 1):
        options = {"model": "bot", "prompt": prompts, "max_tokens": new, "temperature": 0, "echo": True, "logprobs": 2}
        reply = chat.client.completions.create(**options)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, prompts)), 3 * new)
        for index, (choice, prompt) in enumerate(zip(reply.choices, prompts, strict=True)):
            expected, found = reference(torch.tensor([prompt])).logits[0].log_softmax(-1), choice.logprobs
            known = [None, *expected[range(len(prompt) - 1), prompt[1:]].tolist(), *[expected[-1].max().item()] * new]
            assert (choice.index, found.token_logprobs) == (index, pytest.approx(known, abs=0.1))
            best = [max(top.values()) for top in found.top_logprobs[1 : len(prompt)]]
            assert best == pytest.approx(expected[:-1].amax(-1).tolist(), abs=0.1)
            assert choice.text.startswith(tiny.tokenizer().decode(prompt))
            assert all(map(choice.text.startswith, found.tokens[: len(prompt)], found.text_offset))


def test_the_samples_of_several_prompts_are_numbered_in_order_whole_or_streamed(chat):
    options = {"model": "bot", "n": 2, "seed": 1, "temperature": 2, "max_tokens": 6}
    create, prompts, streamed = chat.client.completions.create, ["My parcel", "The app", "Hi"], [""] * 6
    alone = [choice.text for prompt in prompts for choice in create(prompt=prompt, **options).choices]
    for chunk in create(prompt=prompts, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in checked(create(prompt=prompts, **options)).choices] == streamed == alone
    for faulty in (["Hi", "word " * 2000], ["Hi"] * 65):
        with pytest.raises(openai.BadRequestError):
            create(prompt=faulty, **options)


def test_a_bias_and_a_least_length_steer_the_reply(chat):
    usual = chat.ask(logprobs=True)
    first, count = usual.choices[0].logprobs.content[0].token, usual.usage.completion_tokens
    [token] = chat.model.renderer.tokens(first)
    assert chat.ask(logit_bias={token: 100}, max_tokens=3).choices[0].message.content == first * 3
    assert first != chat.ask(logit_bias={token: -100}, logprobs=True).choices[0].logprobs.content[0].token
    assert chat.ask(logit_bias={1: 100}, extra_body={"min_tokens": 4}).usage.completion_tokens == 5
    longer = chat.ask(stop=first, max_tokens=count + 2, extra_body={"min_tokens": count + 2}).choices[0]
    assert (longer.message.content.startswith(usual.choices[0].message.content), longer.finish_reason) == (
        True,
        "length",
    )


def test_what_changes_nothing_is_accepted_and_an_inactive_model_is_asked_once(chat):
    hints = {"safety_identifier": "a", "prompt_cache_key": "b", "service_tier": "auto", "parallel_tool_calls": False}
    hints |= {"stream_options": {"include_obfuscation": False}, "extra_body": {"min_tokens": 0}, "tool_choice": "auto"}
    assert chat.ask(**hints, reasoning_effort="low").choices == chat.ask().choices
    assert [checked(chat.client.models.retrieve(name)).id for name in ("bot", chat.id)] == ["bot", chat.id]
    assert chat.http.get("/health").status_code == 200
    chat.add("old", status=Status.INACTIVE)
    with pytest.raises(openai.NotFoundError):
        chat.client.models.retrieve("old")
    with pytest.raises(openai.ConflictError):
        chat.client.with_options(max_retries=2).chat.completions.create(model="old", messages=MESSAGES)
    assert chat.metric("seatrial_requests_total", status="409") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_supported_is_refused_by_name(chat, stream):
    refused = {
        "audio": {"voice": "a", "format": "wav"},
        "store": True,
        "logit_bias": {"99999": 1},
        "temperature": -1,
        "top_logprobs": 2,
        "messages": [],
    }
    for name, value in refused.items():
        with pytest.raises(openai.BadRequestError) as error:
            chat.ask(stream=stream, **{name: value})
        assert (error.value.param, name in error.value.message) == (name, True)
    with pytest.raises(openai.BadRequestError) as error:
        chat.ask(stream=stream, messages=MESSAGES * 200)
    assert error.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        chat.ask(stream=stream, model="nobody")
    assert chat.ask(tools=[], response_format={"type": "text"}, stop=None).choices
    assert chat.dispatcher.monitor.in_flight(chat.id).total() == 0


def test_a_hang_up_ends_the_generation_and_a_failure_ends_the_stream(chat):
    step = chat.model.engine.step
    chat.model.engine.step = lambda: time.sleep(0.02) or step()
    with chat.ask(stream=True, max_tokens=900, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        [generation] = chat.model.engine.generations
    servers.eventually(
        lambda: not chat.model.engine.generations and not chat.dispatcher.monitor.in_flight(chat.id).total()
    )
    assert generation.replies[0].length < 900

    with (
        chat.ask(stream=True, max_tokens=900, extra_body={"ignore_eos": True}) as stream,
        pytest.raises(openai.APIError, match="cut off"),
    ):
        chat.model.engine._sample = None
        list(stream)


def test_a_stress_check_times_the_first_token_and_the_gaps(chat, chatty):
    step = chat.model.engine.step
    chat.model.engine.step = lambda: time.sleep(0.01) or step()
    target = Target(chat.url, "chat", [chat.id], (chatty / "model/validation.jsonl").read_bytes(), "")
    samples = run_locust(target, StressSettings(rate=20, requests=20, warmup=0))
    assert (report := summarise(samples)).errors == {}
    assert all(10 <= s.ttft_ms < s.latency_ms and 0 < s.itl_ms < s.latency_ms / 5 for s in samples)
    assert judge(report, SloSettings(p95_ms=None, ttft_p50_ms=1e6, itl_p50_ms=1e6)).outcome == Outcome.PASS
    for key in ("ttft_p50_ms", "itl_p50_ms"):
        assert f"above slo.{key}=0.1" in judge(report, SloSettings(p95_ms=None, **{key: 0.1})).reason


def test_preferences_become_training_pairs_only_where_text_is_kept(chat, tmp_path):
    good, bad = (chat.ask(temperature=2, seed=seed, max_tokens=9) for seed in (0, 1))
    unkept = chat.ask(model=chat.add("bot"))
    for winner, loser in ((bad, good), (good, bad), (good, unkept)):  # the second replaces the first
        assert chat.http.post("/v1/feedback", json={"winner": winner.id, "loser": loser.id}).status_code == 200
    (path := tmp_path / "pairs.jsonl").write_text(chat.http.get("/v1/preferences?name=bot").text)
    [(_, row)] = read_pairs(DataFile("pairs", path))
    texts = [reply.choices[0].message.content for reply in (good, bad)]
    assert (row["prompt"], [row[side][0]["content"] for side in ("chosen", "rejected")]) == (MESSAGES, texts)


def test_best_of_n_returns_what_the_stored_reward_model_likes_best(chatty, tmp_path):
    classifier = tiny.save_classifier(tmp_path / "classifier")
    template = "chat.reward_template={{ messages[-1].content }}"
    settings = load(None, [f"chat.reward={classifier}", "chat.best_of=6", "chat.temperature=2", template])
    source, kind = open_source(chatty), kind_named("chat")
    export = Export(source, "chat", read_samples(source.folder, "chat"), kind.companions(settings, open_source))
    assert export.to_fp4(tmp_path / "fp4", settings.quant).fidelity.agreement > 0.9
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    classifier.rename(tmp_path / "gone")
    assert "reward/model.safetensors" in json.loads((tmp_path / "fp4/seatrial.json").read_text())["files"]

    model = kind.serve(stored_source(tmp_path / "fp4"), settings, CpuBackend())
    [reply] = model.run([model.encode({"messages": MESSAGES, "max_tokens": 9, "seed": 0, "return_scores": True})])
    candidates = reply.candidates
    logits = torch.cat([hf_model(**tiny.tokenizer()(c.text, return_tensors="pt")).logits for c in candidates])
    expected = (logits[:, 1] - logits[:, 0]).tolist()
    assert [c.score for c in candidates] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
    assert ([choice.text for choice in reply.choices], len(candidates)) == ([candidates[0].text], 6)


def test_metrics_count_each_refusal_as_its_client_got_it_and_count_tokens_and_cache_hits(chat):
    for mistake in ({"temperature": 9}, {"max_tokens": 10**6}, {"n": 2, "extra_body": {"best_of": 1}}) * 3:
        with pytest.raises(openai.BadRequestError):
            chat.ask(**mistake)
    assert (
        chat.metric("seatrial_requests_total", status="400", traffic="live")
        == chat.metric("seatrial_requests_total")
        == 9
    )
    _, usage = (chat.ask().usage for _ in range(2))
    assert chat.metric("seatrial_tokens_total", direction="output") == 2 * usage.completion_tokens
    assert chat.metric("seatrial_cached_tokens_total") == usage.prompt_tokens


def test_a_check_sends_the_users_requests_at_the_size_of_their_traffic(chat, tmp_path):
    inputs = tiny.write_rows(tmp_path / "inputs.jsonl", [{"messages": [{"role": "user", "content": "My own parcel."}]}])
    sizes = f"stress.inputs={inputs}", "stress.prompt_tokens=200", "stress.reply_tokens=40"
    settings = load(None, [*sizes, "stress.requests=3", "stress.max_requests=3", "stress.warmup=0", "stress.rate=20"])
    check = Checks(chat.fleet.stores, chat.url).run(chat.registry.get(chat.id), settings, "by hand")
    sent, replied = (
        chat.metric("seatrial_tokens_total", traffic="check", direction=side) for side in ("input", "output")
    )
    template = len(chat.model.renderer.prompt([{"role": "user", "content": "99999 "}], 100))
    assert (check.report.failures, replied, 200 < sent / 3 <= 202 + template) == (0, 3 * 40, True)
