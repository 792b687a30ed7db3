"""`python -m benchmarks.adapters`: eight streams over four adapters of one base, against eight on one, over HTTP."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peft
import torch
import transformers

from benchmarks import servers
from benchmarks.chat import SAMPLES, Client, Prompts
from benchmarks.timing import medians
from conf.schema import ModelSettings
from modeling.folder.source import open_source

ADAPTERS, RANK = 4, 16
# Drafts are off, since each adapter would repeat itself to another degree.
SETTINGS = "kind=chat", "precision=bf16", "chat.share_base=true", "chat.draft_tokens=0", *servers.OPEN_GATES


def streams(clients: list[Client]) -> None:
    with ThreadPoolExecutor(SAMPLES) as pool:
        list(pool.map(lambda index: clients[index % len(clients)].stream(), range(SAMPLES)))


def main() -> None:
    base, clients = open_source(ModelSettings.base).folder, []
    prompts = Prompts(base)
    with tempfile.TemporaryDirectory() as scratch, servers.service() as (url, command):
        for number in range(ADAPTERS):
            config = peft.LoraConfig(r=RANK, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
            torch.manual_seed(number)
            adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
            adapted.save_pretrained(folder := Path(scratch) / f"a{number}")
            command("submit", str(folder), f"name={folder.name}", *SETTINGS)
            clients.append(Client(url, prompts, model=folder.name, ignore_eos=True))
        times = medians({"one": partial(streams, clients[:1]), "four": partial(streams, clients)}, rounds=5)
    print(f"on one {times['one']:.2f} s, over four {times['four']:.2f} s: {times['one'] / times['four']:.2f}x")


if __name__ == "__main__":
    main()
