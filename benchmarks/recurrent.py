"""`python -m benchmarks.recurrent`: eight questions on one state in a Qwen3.5 shape, as a tree and with paths apart.

The layers have the sizes of the 0.8B model and random weights. There is one group of four of its 24 layers.
"""

import functools

import numpy as np
import torch
import transformers
from torch import Tensor

from benchmarks.timing import medians
from modeling.backends import machine
from modeling.backends.cpu.backend import CpuBackend
from modeling.network.backbone import Backbone

STATE, QUESTION, QUESTIONS = 280, 12, 8
SHAPE = {
    "vocab_size": 1000,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


def main() -> None:
    machine.claim()
    chance = np.random.default_rng(0)
    state = chance.integers(1000, size=STATE).tolist()
    paths = [(*state, *chance.integers(1000, size=QUESTION).tolist()) for _ in range(QUESTIONS)]
    backbones, results = {}, {}
    for name in ("tree", "apart"):
        torch.manual_seed(0)
        decoder = transformers.Qwen3_5TextModel(transformers.Qwen3_5TextConfig(**SHAPE)).eval()
        backbones[name] = Backbone(decoder, CpuBackend(), share_prefixes=name == "tree")

    def probabilities(name: str) -> Tensor:
        hidden = (backbone := backbones[name])(paths)
        return (hidden.states[[row[-1] for row in hidden.rows]] @ backbone.decoder.embed_tokens.weight[:4].T).softmax(
            -1
        )

    def step(name: str) -> None:
        backbones[name].zero_grad()
        (found := probabilities(name))[:, 0].log().sum().backward()
        results[name] = found.detach(), torch.cat([p.grad.flatten() for p in backbones[name].decoder.parameters()])

    with torch.no_grad():
        answering = medians({name: functools.partial(probabilities, name) for name in backbones}, rounds=1)
    training = medians({name: functools.partial(step, name) for name in backbones}, rounds=1, warmup=0)
    for work, times in (("Answering", answering), ("Training", training)):
        print(f"{work}: {times['tree']:.2f} s against {times['apart']:.2f} s: {times['apart'] / times['tree']:.1f}x")
    (ours, gradient), (theirs, expected) = results.values()
    print(f"Probabilities differ by {(ours - theirs).abs().max():.1g}.")
    print(f"Gradients differ by {(gradient - expected).norm() / expected.norm():.1g} (relative).")


if __name__ == "__main__":
    main()
