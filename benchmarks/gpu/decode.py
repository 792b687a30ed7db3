"""A decode step of a 4B shape, from tokens to the next tokens, beside plain transformers and the memory floor."""

from collections import Counter

import torch
from transformers import PreTrainedModel

from benchmarks.gpu.rig import Rig
from conf.schema import EngineSettings
from modeling.backends.sampling import Draw, Sampling
from modeling.kinds.chat.loading import without_cache_or_graphs
from modeling.kinds.chat.memory import TreeMemory
from modeling.kinds.chat.output import OutputLayer
from modeling.network.loading import prepare
from modeling.tree.decoder import cached_values
from modeling.tree.packing import Path

CONTEXT, STEPS = 512, 30
GREEDY = Draw(Sampling(temperature=0), Counter(), 0.0)


@torch.no_grad()
def plain_step(rig: Rig, model: PreTrainedModel, prompts: list[Path]) -> float:
    output = model(torch.tensor(prompts, device=rig.backend.device), use_cache=True, logits_to_keep=1)

    def step() -> None:
        nonlocal output
        output = model(output.logits.argmax(-1), cache=output.cache, use_cache=True)

    return rig.median(step, STEPS)


@torch.no_grad()
def our_steps(rig: Rig, model: PreTrainedModel, batches: list[list[Path]]) -> list[float]:
    engine, backend = EngineSettings(), rig.backend
    backbone = prepare(model, None, backend, without_cache_or_graphs(engine)).backbone
    tokens = 64 + sum(len(prompt) + STEPS + 1 for prompt in batches[-1])
    memory, head = TreeMemory(backbone, tokens * backbone.token_bytes, engine), OutputLayer(model, backend, engine)

    def time(prompts: list[Path]) -> float:
        memory.clear()
        for prompt in prompts:
            memory.prefill([prompt])
        places, last = [memory.follow(prompt, [()])[0] for prompt in prompts], [0] * len(prompts)

        def step() -> None:
            choices = backend.sample(head(memory.decode(places, last)), [GREEDY] * len(places))
            last[:] = [choice.token for choice in choices]

        return rig.median(step, STEPS)

    return [time(prompts) for prompts in batches]


def weight_bytes(model: PreTrainedModel) -> int:
    """Returns what a step reads of the weights: all but the table of embeddings."""
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers())) - model.get_input_embeddings().weight.nbytes


def run(rig: Rig) -> None:
    config, context = rig.config("4b", memory_share=0.35), 6 if rig.tiny else CONTEXT
    batches = [rig.paths(config, (context,) * replies) for replies in (1, 2 if rig.tiny else 32)]
    print(
        f"Milliseconds for a step at {context} tokens. Targets: BF16 within 1.6x of its floor; FP4 1.5x at one reply."
    )
    found: dict[str, list[float]] = {}
    with rig.step("transformers"):
        model = rig.model(config, fp4=False)
        found["transformers"] = [plain_step(rig, model, prompts) for prompts in batches]
    for name in ("BF16", "FP4"):
        with rig.step(name):
            model = None  # so that its memory is free for the next
            found[name] = our_steps(rig, model := rig.model(config, fp4=name == "FP4"), batches)
            for index, prompts in enumerate(batches):
                floor = (weight_bytes(model) + 2 * cached_values(config) * context * len(prompts)) / rig.bandwidth
                time = found[name][index]
                others = (f"{times[index] / time:.2f}x as fast as {n}" for n, times in found.items() if n != name)
                line = f"{1000 * time:.2f}, {time / floor:.2f}x its floor of {1000 * floor:.2f}"
                print(f"{name}, {len(prompts)} replies: {', '.join([line, *others])}", flush=True)
