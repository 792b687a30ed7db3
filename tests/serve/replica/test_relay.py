"""`engine.name=vllm`, with llama.cpp's server behind the relay. It has the protocol, without vLLM's additions."""

import asyncio
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import fastapi
import psutil
import pytest
import torch
import transformers
from fastapi.responses import JSONResponse, StreamingResponse

from conf.errors import CheckError, InputError
from conf.load import load
from modeling.backends.cpu.backend import CpuBackend
from modeling.folder.source import open_source
from modeling.kinds.chat.loading import load_chat
from modeling.kinds.chat.measures import MEASURES
from modeling.kinds.request import TooLongError
from registry.stores import Stores
from serve.control.conversion import convert
from serve.replica.loading import fetch
from serve.replica.runner import ChatRunner
from serve.replica.vllm import process
from serve.replica.vllm.relay import Relay
from serve.replica.vllm.replica import RelayReplica
from tests.support import servers, tiny, vllm
from tests.support.command import BRIEF_CHECK, Seatrial

BODY = {"messages": [{"role": "user", "content": tiny.TICKETS[0]["state"]}], "max_tokens": 40, "temperature": 0}


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_VLLM", path := vllm.install(tmp_path, servers.program("llama-server", servers.TOOLS)))
    return path


def stored(model, *settings):
    stores = Stores.from_environment()
    submission = stores.registry().create(str(model), "bot", "bf16", load(None, ["engine.name=vllm", *settings]))
    return replace(submission, **convert(submission, stores.artifacts_url, None, None))


async def started(submission, gpus=0):
    await (replica := object.__new__(RelayReplica)).__init__(submission, Stores.from_environment().artifacts_url, gpus)
    return replica


def group_of(leader):
    return [p for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie" and _group(p) == leader]


def _group(member):
    try:
        return os.getpgid(member.pid)
    except ProcessLookupError:
        return None


@pytest.mark.slow
def test_a_relayed_reply_is_our_own_engines_and_a_child_that_hangs_ends_its_replica(
    chatty, program, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr("modeling.backends.machine.claim", lambda *_: None)
    monkeypatch.setattr("os._exit", lambda status: ended.set())
    monkeypatch.setenv("SEATRIAL_API_KEY", "ours")
    submission, ended = stored(chatty / "model"), threading.Event()
    settings, source = submission.settings, fetch(submission, Stores.from_environment().artifacts())
    own = load_chat(source, settings.engine, settings.chat, CpuBackend())

    async def use():
        replica = await started(submission, gpus=2)
        for options in ({}, {"stop": ["desk"]}, {"max_tokens": 3, "n": 2}):
            [expected] = own.run([own.encode(BODY | options)])
            assert (await replica.infer(BODY | options)).choices == expected.choices
            pieces = [piece async for piece in replica.stream(BODY | options | {"stream": True})]
            assert "".join(d.text for p in pieces for d in p.choices if d.index == 0) == expected.choices[0].text
        assert isinstance(await replica.infer(BODY | {"max_tokens": 5000}), InputError)
        with pytest.raises(RuntimeError, match="left its grammar"):  # this server ignores it
            await replica.infer(BODY | {"response_format": {"type": "json_object"}})

        leader = replica._vllm._child.pid
        assert len(group_of(leader)) == 3  # with its worker and the watcher
        monkeypatch.setattr(process, "HEALTH_TIMEOUT_S", 0.2)
        os.kill(leader, signal.SIGSTOP)
        assert await asyncio.to_thread(ended.wait, 60)
        assert await replica.probe() is None
        servers.eventually(lambda: not group_of(leader))
        await replica._vllm.http.close()

    asyncio.run(use())
    arguments, variables = json.loads((tmp_path / "started.json").read_text())
    options = dict(zip(arguments[2::2], arguments[3::2], strict=True))
    assert (options["--host"], options["--tensor-parallel-size"]) == ("127.0.0.1", "2")
    assert ("VLLM_NO_USAGE_STATS" in variables, "SEATRIAL_API_KEY" in variables) == (True, False)
    assert "vllm: " in capfd.readouterr().err


def answering_as_vllm(folder):
    """Greedy replies from transformers, with the token ids and log-probabilities that vLLM adds to the protocol."""
    model, app = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), fastapi.FastAPI()

    @app.post("/v1/completions")
    def complete(body: dict):
        if body.get("seed"):
            return JSONResponse({"error": {"message": "No seeds.", "code": 400, "param": "seed"}}, 400)
        start, prompt = len(body["prompt"]), torch.tensor([body["prompt"]])
        [path] = model.generate(prompt, max_new_tokens=body["max_tokens"], do_sample=False).tolist()
        rows = [None, *model(torch.tensor([path])).logits[0].log_softmax(-1).tolist()]

        def choice(first, end):
            places = list(zip(path[first:end], rows[first:end], strict=True))
            top = [row and {f"token_id:{id}": row[id] for id in (token, row.index(max(row)))} for token, row in places]
            logprobs = {"token_logprobs": [row and row[token] for token, row in places], "top_logprobs": top}
            ends = "length" if end == len(path) else None
            return {
                "choices": [{"text": "", "token_ids": path[first:end], "logprobs": logprobs, "finish_reason": ends}]
            }

        if body.get("echo"):
            return choice(0, len(path))
        events = [choice(at, min(at + 2, len(path))) for at in range(start, len(path), 2)]
        events.append({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 5}}})
        return StreamingResponse(iter([*(f"data: {json.dumps(event)}\n\n" for event in events), "data: [DONE]\n\n"]))

    return servers.http(app)


def test_log_probabilities_ranking_and_the_gate_go_through_the_relay(chatty):
    source, settings = open_source(chatty), load(None, ["engine.activations=fp32", "chat.cache_mb=8"])
    own, measure = load_chat(source, settings.engine, settings.chat, CpuBackend()), MEASURES["likelihood"]
    row = {"input": BODY, "label": [{"role": "assistant", "content": "The desk will call."}]}
    echo = {"prompt": "My parcel is late", "echo": True, "logprobs": 1, "temperature": 0}

    async def use(url):
        async with aiohttp.ClientSession(url) as http:
            relay = Relay(SimpleNamespace(http=http), source, settings.chat, 512, None, ThreadPoolExecutor(1))
            runner = ChatRunner(relay, relay, ThreadPoolExecutor(1))
            for body in (echo | {"max_tokens": 0}, echo | {"max_tokens": 3}, BODY | {"logprobs": 1, "best_of": 2}):
                found, [expected] = await runner.infer(body), own.run([own.encode(body)])
                ours, theirs = (piece.choices[0].logprobs for piece in (found, expected))
                assert (found.choices[0].text, found.usage) == (expected.choices[0].text, expected.usage)
                assert [e.logprob for e in ours] == pytest.approx([e.logprob for e in theirs], abs=1e-3)
                assert [[t.token for t in e.top_logprobs] for e in ours] == [
                    [t.token for t in e.top_logprobs] for e in theirs
                ]
            assert found.usage.cached_tokens == 5
            assert await runner.score(measure, row) == pytest.approx(
                measure.of_model(own, BODY, row["label"]), rel=1e-3
            )
            assert "seed is refused by vLLM: No seeds" in str(await runner.infer(BODY | {"seed": 1}))
            assert isinstance(await runner.infer(BODY | {"max_tokens": 600}), TooLongError)

    with answering_as_vllm(source.folder) as url:
        asyncio.run(use(url))


def test_an_engine_that_is_missing_or_does_not_start_is_reported_with_its_cause(chatty, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling.backends.machine.claim", lambda *_: None)
    submission = stored(chatty / "model")
    with pytest.raises(CheckError, match="needs SEATRIAL_VLLM"):
        asyncio.run(started(submission))
    (path := tmp_path / "vllm").write_text(
        "#!/bin/sh\necho 'ValueError: No memory.'; echo 'RuntimeError: See above.'; exit 3"
    )
    path.chmod(0o755)
    monkeypatch.setenv("SEATRIAL_VLLM", str(path))
    with pytest.raises(CheckError, match="status 3 as it started. It said: ValueError: No memory"):
        asyncio.run(started(submission))


@pytest.mark.parametrize(
    "settings", [["serve.gpus=2"], ["engine.name=vllm", "serve.gpus=1.5"], ["engine.name=vllm", "chat.share_base=true"]]
)
def test_settings_that_do_not_suit_the_engine_are_refused(settings):
    with pytest.raises(InputError, match="engine.name=vllm"):
        load(None, settings)


def test_a_model_of_another_kind_is_refused_before_it_is_converted(base, monkeypatch):
    monkeypatch.setattr("modeling.backends.machine.claim", lambda *_: None)
    with pytest.raises(InputError, match="does not serve models of the kind decision"):
        stored(base, "kind=decision")


@pytest.mark.slow
@pytest.mark.drill
def test_killing_an_engine_or_its_replica_under_traffic_fails_no_request_and_leaves_no_process(
    chatty, program, tmp_path
):
    with Seatrial(tmp_path).up() as seatrial, ThreadPoolExecutor(3) as clients:
        settings = dict(pair.split("=") for pair in BRIEF_CHECK) | {"engine.name": "vllm", "serve.replicas": "2"}
        settings |= {"engine.threads": "null", "quality.max_drop": "null", "precision": "bf16", "name": "bot"}
        seatrial("submit", chatty, *(f"{key}={value}" for key, value in settings.items()))
        [submission], done = seatrial.registry.find(), threading.Event()

        def engines():
            return [child for replica in seatrial.replicas(submission.id) for child in replica.children()]

        def client(_):
            statuses = []
            while not done.is_set():
                body = BODY | {"model": "bot", "max_tokens": 200, "ignore_eos": True, "logit_bias": {"50": 100}}
                statuses.append(seatrial.http.post("/v1/chat/completions", json=body).status_code)
            return statuses

        traffic = clients.map(client, range(3))
        try:
            for victim_of in (lambda engine: engine, lambda engine: engine.parent()):
                servers.eventually(lambda: len(engines()) == 2 and all(len(group_of(e.pid)) == 3 for e in engines()))
                servers.eventually(lambda: all(len(e.net_connections()) > 1 for e in engines()))  # both are at work
                victim_of(engine := engines()[0]).kill()
                servers.eventually(lambda: not group_of(engine.pid))
            leaders = [engine.pid for engine in engines()]
        finally:
            done.set()
        assert {status for statuses in traffic for status in statuses} == {200}
        assert seatrial.registry.get(submission.id).status == "deployed"
    servers.eventually(lambda: not any(map(group_of, leaders)))
