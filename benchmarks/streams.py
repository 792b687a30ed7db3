"""`python -m benchmarks.streams GGUF LLAMA_SERVER`: greedy streams beside llama.cpp, each with and without drafts.

Drafts gain by how a reply repeats itself, so all servers get the same prompts, in turns, and their times are summed.
"""

import contextlib
import sys
from collections import defaultdict

from benchmarks import servers
from benchmarks.chat import EIGHT, ONE, SAMPLES, Client, Prompts
from benchmarks.timing import seconds
from conf.schema import ModelSettings
from modeling.backends import machine
from modeling.folder.source import open_source

ROUNDS = {ONE: 8, EIGHT: 2}
LLAMA_DRAFTS = {
    "no drafts": "",
    "its default drafts": "--spec-default",
    "short drafts": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    "long drafts": "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
}


def main(gguf: str, llama_server: str) -> None:
    folder, ours, theirs = open_source(ModelSettings.base).folder, {}, {}
    with contextlib.ExitStack() as stack:
        url, command = stack.enter_context(servers.service())
        for name, drafts in (("drafts", "null"), ("none", "0")):
            settings = "kind=chat", "precision=fp4", "quant.method=nearest", f"chat.draft_tokens={drafts}"
            command("submit", ModelSettings.base, f"name={name}", *settings, *servers.OPEN_GATES)
            ours[f"Seatrial, {name}"] = Client(url, Prompts(folder), model=name, ignore_eos=True)
        for name, drafts in LLAMA_DRAFTS.items():
            options = "--parallel", str(SAMPLES), "--ctx-size", "2048", "--no-kv-unified", "--cache-ram", "0"
            line = llama_server, "--model", gguf, "--threads", str(machine.cores()), *options, *drafts.split()
            theirs[f"llama.cpp, {name}"] = Client(
                stack.enter_context(servers.peer(*line)), Prompts(folder), ignore_eos=True
            )
        for client in (ours | theirs).values():
            client.stream()
        for case, rounds in ROUNDS.items():
            times = defaultdict[str, float](float)
            for _ in range(rounds):
                for name, client in (ours | theirs).items():
                    times[name] += seconds(client.stream if case == ONE else client.streams) / rounds
            print(f"{case}: {'; '.join(f'{name} {taken:.2f} s' for name, taken in times.items())}")
            print(
                f"against its fastest: {min(times[name] for name in theirs) / times['Seatrial, drafts']:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
