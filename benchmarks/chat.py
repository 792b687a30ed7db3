"""`python -m benchmarks.chat [GGUF LLAMA_SERVER...]`: generation beside transformers, and llama.cpp's server.

Every reply has 64 tokens: the model's end token is swapped for one that it never says. No two prompts begin alike.
Servers are timed over HTTP, without drafts.
`transformers serve` has no `n`, so its best-of-8 is `generate` in this process.
"""

import functools
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
import transformers
from transformers import PreTrainedModel

from benchmarks import servers
from benchmarks.timing import medians, seconds
from conf.schema import ModelSettings
from modeling.backends import machine
from modeling.folder.source import open_source
from modeling.kinds.samples import PROSE

SHORT, LONG, REPLY, SAMPLES, TOP_K = 64, 1024, 64, 8, 40
ONE, EIGHT, BEST = "one stream", "eight streams", "best-of-8"
DTYPES, PATIENCE_S = ("float32", "bfloat16"), 12


def timed(work: Callable[[], object]) -> float:
    """The median of up to five rounds, after one to warm up. A slow pair gets fewer."""
    first = seconds(work)
    return first if first > 2 * PATIENCE_S else medians({0: work}, max(1, min(5, int(PATIENCE_S / first))), warmup=0)[0]


class Prompts:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._text, self._starts = self.tokenizer.encode(" ".join(PROSE.read_text().split())), itertools.count(0, 7)
        self._frame = len(self.tokens([{"role": "user", "content": ""}]))

    def tokens(self, messages: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def new(self, tokens: int) -> list[dict[str, str]]:
        start = next(self._starts) % (len(self._text) - LONG)
        return [{"role": "user", "content": self.tokenizer.decode(self._text[start : start + tokens - self._frame])}]


class Client:
    def __init__(self, url: str, prompts: Prompts, **options: object) -> None:
        self._http, self._prompts = httpx.Client(base_url=url, timeout=600, headers={"Connection": "close"}), prompts
        self._options = {"max_tokens": REPLY} | options

    def stream(self, _: object = None) -> None:
        body = {"messages": self._prompts.new(SHORT), "temperature": 0, "stream": True} | self._options
        with self._http.stream("POST", "/v1/chat/completions", json=body) as reply:
            *_, last = (line for line in reply.raise_for_status().iter_lines() if line.startswith("data: {"))
        assert json.loads(last[6:])["choices"][0]["finish_reason"] == "length", last

    def streams(self) -> None:
        with ThreadPoolExecutor(SAMPLES) as clients:
            list(clients.map(self.stream, range(SAMPLES)))

    def best(self, samples_key: str) -> None:
        body = {"messages": self._prompts.new(LONG), "temperature": 1, "top_k": TOP_K, samples_key: SAMPLES}
        reply = self._http.post("/v1/chat/completions", json=body | self._options).raise_for_status().json()
        assert {choice["finish_reason"] for choice in reply["choices"]} == {"length"}

    def measure(self, samples_key: str | None = None) -> dict[str, float]:
        times = {ONE: timed(self.stream), EIGHT: timed(self.streams)}
        return times | ({BEST: timed(functools.partial(self.best, samples_key))} if samples_key else {})


@torch.inference_mode()
def generate(model: PreTrainedModel, prompts: Prompts, prefill_once: bool) -> None:
    tokens, cache = torch.tensor([prompts.tokens(prompts.new(LONG))]), None
    if prefill_once:
        (cache := model(tokens[:, :-1], logits_to_keep=1).past_key_values).batch_repeat_interleave(SAMPLES)
    options = {"max_new_tokens": REPLY, "do_sample": True, "top_k": TOP_K, "cache": cache}
    model.generate(tokens := tokens.repeat(SAMPLES, 1), attention_mask=torch.ones_like(tokens), **options)


def endless(folder: Path) -> Path:
    shutil.copytree(open_source(ModelSettings.base).folder, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.eos_token = tokenizer.added_tokens_decoder[max(tokenizer.added_tokens_decoder)]
    tokenizer.save_pretrained(folder)
    (folder / "special_tokens_map.json").unlink(missing_ok=True)  # it would bring the old one back
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"eos_token_id": tokenizer.eos_token_id}))
    return folder


def report(name: str, times: dict[str, float]) -> dict[str, float]:
    print(f"{name}: {', '.join(f'{case} {taken:.2f} s' for case, taken in times.items())}", flush=True)
    return times


def transformers_at_its_fastest(folder: Path, prompts: Prompts) -> dict[str, float]:
    found = []
    for dtype, batching in itertools.product(DTYPES, ([], ["--continuous-batching"])):
        with servers.peer(servers.BIN / "transformers", "serve", folder, "--dtype", dtype, *batching) as url:
            name = " ".join(["transformers serve", dtype, *batching])
            found.append(report(name, Client(url, prompts, model=str(folder)).measure()))
    for dtype, once in itertools.product(DTYPES, (True, False)):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        taken = timed(functools.partial(generate, model, prompts, once))
        found.append(report(f"generate {dtype}{', its prompt computed once' * once}", {BEST: taken}))
    return {case: min(times[case] for times in found if case in times) for case in (ONE, EIGHT, BEST)}


def main(gguf: str = "", *llama_servers: str) -> None:
    machine.claim()
    with tempfile.TemporaryDirectory() as scratch:
        prompts, ours = Prompts(folder := endless(Path(scratch) / "model")), {}
        for precision in ("bf16", "fp4"):
            settings = "kind=chat", f"precision={precision}", "quant.method=nearest", "chat.draft_tokens=0"
            with servers.seatrial(str(folder), *settings) as url:
                client = Client(url, prompts, model="bench", ignore_eos=True)
                ours[precision] = report(precision, client.measure("best_of"))
        peers = {}
        for server in llama_servers:
            options = "--parallel", str(SAMPLES), "--ctx-size", "10240", "--no-kv-unified", "--cache-ram", "0"
            with servers.peer(server, "--model", gguf, "--threads", str(machine.cores()), *options) as url:
                peers[server] = report(server, Client(url, prompts, ignore_eos=True).measure("n"))
        peers |= {"transformers": transformers_at_its_fastest(folder, prompts), "BF16": ours["bf16"]}
    for name, times in peers.items():
        print(f"FP4 against {name}: {', '.join(f'{case} {times[case] / t:.2f}x' for case, t in ours['fp4'].items())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
