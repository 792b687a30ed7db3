"""`python -m benchmarks.training ROWS.jsonl`: our loop beside a plain transformers and PEFT one, on the same rows.

Both train the `readout` head's prompts, in FP32 on a CPU. The plain loop reads only the label logits of each last
token, and is timed both as one padded batch and in pieces sorted by length. Its faster time counts.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import replace

import peft
import torch
import transformers

from benchmarks.loops import opened
from benchmarks.timing import medians
from conf.body import Body
from modeling.kinds.decision.encoder import Encoded
from modeling.kinds.decision.readout import ReadoutPrompt
from train.loop.step import Loop

ROWS, PIECE = 3, 8


class PlainLoop:
    def __init__(self, loop: Loop) -> None:
        settings, self.device = loop.plan.settings.model, loop.backend.device
        dtype = torch.float32 if loop.backend.training_precision == "fp32" else torch.bfloat16
        self.model = transformers.AutoModelForCausalLM.from_pretrained(loop.base.weights, dtype=dtype).to(self.device)
        config = peft.LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear")
        trainable = [p for p in peft.get_peft_model(self.model, config).parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, fused=True)

    def step(self, prompts: list[ReadoutPrompt], piece: int) -> None:
        self.optimizer.zero_grad()
        prompts = sorted(prompts, key=lambda prompt: len(prompt.path))
        for start in range(0, len(prompts), piece):
            some = prompts[start : start + piece]
            tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(p.path) for p in some], True).to(self.device)
            states = self.model.model(tokens, use_cache=False).last_hidden_state  # padding follows, so needs no mask
            last = states[range(len(some)), [len(p.path) - 1 for p in some]]
            logits = last @ self.model.lm_head.weight[list(some[0].rows)].T
            (-logits.log_softmax(-1)[:, 0].sum()).backward()
        self.optimizer.step()


def compare(loop: Loop, plain: PlainLoop, label: str) -> None:
    rows = loop.rows["train"].read(range(ROWS))
    prompts = [prompt for row in rows for prompt in loop.recipe.model.encode(row["input"]).prompts]
    variants: dict[int, Callable[[], object]] = {
        piece: functools.partial(plain.step, prompts, piece) for piece in (PIECE, len(prompts))
    }
    times = medians(variants | {0: loop.step}, rounds=1)
    ours, tokens = times.pop(0), sum(len(prompt.path) for prompt in prompts)
    theirs = min(times.values())
    print(f"{label}: {tokens / ours:.0f} tokens/s against {tokens / theirs:.0f}: {theirs / ours:.2f}x.")


def main(file: str) -> None:
    with opened("decision", f"data.train={file}", "model.head=readout", f"train.batch_size={ROWS}") as loop:
        loop.rows["train"], plain = loop.rows["train"].select(range(ROWS)), PlainLoop(loop)
        compare(loop, plain, "As they are")

        encode, first_tokens = loop.recipe.model.encode, itertools.count(100)

        def unshared(body: Body) -> Encoded:
            encoded = encode(body)
            return replace(
                encoded, prompts=[replace(p, path=(next(first_tokens), *p.path[1:])) for p in encoded.prompts]
            )

        loop.recipe.model.encode = unshared
        compare(loop, plain, "Each prompt with a first token of its own, so that nothing is shared")


if __name__ == "__main__":
    main(*sys.argv[1:])
