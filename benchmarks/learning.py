"""`python -m benchmarks.learning PLOT.png`: held-out reward during `rl`, over three seeds, for two models.

SmolLM2 learns the sample task with GRPO. A looped model of random weights learns with RLTT to name the larger of two
digits; it sees a fifth of the pairs only in the evaluation.
"""

import itertools
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers
from matplotlib.figure import Figure

from benchmarks.loops import opened
from modeling.kinds.samples import shipped
from train.run.folder import METRICS

SEEDS = 0, 1, 2
WORDS = "<end>", *"0123456789", "?"


def looped_task(folder: Path) -> list[str]:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}?"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=WORDS[0], chat_template=template)
    tokenizer.save_pretrained(folder / "base")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "total_ut_steps": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
    config = transformers.AutoConfig.for_model("ouro", vocab_size=len(WORDS), eos_token_id=0, **shape, **heads)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    pairs = random.Random(0).sample(list(itertools.product(range(10), repeat=2)), 100)
    for split, some in (("train", pairs[20:]), ("validation", pairs[:20])):
        rows = (json.dumps({"prompt": f"{a} {b}", "answer": str(max(a, b))}) + "\n" for a, b in some)
        (folder / f"{split}.jsonl").write_text("".join(rows))
    data = [f"data.{split}={folder / split}.jsonl" for split in ("train", "validation")]
    train = (
        "train.steps=200",
        "train.batch_size=32",
        "train.lr=5e-4",
        "train.eval_every=10",
        "train.checkpoint_every=200",
    )
    return [
        f"model.base={folder / 'base'}",
        "model.full=true",
        "rl.max_tokens=1",
        "rl.group=16",
        "rl.beta=0.001",
        *data,
        *train,
    ]


def curve(*overrides: str) -> dict[int, float]:
    with opened("rl", "chat.cache_mb=256", *overrides) as loop:
        loop.train({"worker": "benchmark"})
        rows = (row for row in loop.run.read_log(METRICS) if "validation_reward" in row)
        assert loop.state.before
        return {0: loop.state.before["reward"]} | {row["global_step"]: row["validation_reward"] for row in rows}


def main(plot: str) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    with tempfile.TemporaryDirectory() as scratch:
        files = shipped("tasks")
        tasks = {
            "SmolLM2-135M, GRPO": [
                f"data.train={files['train']}",
                f"data.validation={files['test']}",
                "train.steps=20",
            ],
            "a looped model, T = 4, RLTT": looped_task(Path(scratch)),
        }
        for axes, (name, settings) in zip(figure.subplots(1, 2, sharey=True), tasks.items(), strict=True):
            for seed in SEEDS:
                started, rewards = time.monotonic(), curve(*settings, f"train.seed={seed}")
                shown = " ".join(f"{reward:.2f}" for reward in rewards.values())
                print(f"{name}, seed {seed}, {time.monotonic() - started:.0f} s: {shown}", flush=True)
                axes.plot(rewards.keys(), rewards.values(), marker=".", label=f"seed {seed}")
            axes.set(title=name, xlabel="step", ylabel="held-out reward", ylim=(0, 1.03))
            axes.legend(loc="lower right")
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
