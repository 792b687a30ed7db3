"""`python -m benchmarks.rl`: an update under `rl-prefix` beside `rl-baseline`, and the whole step with its sampling.

Both learn from the same sampled group. The baseline is timed as one pass and in waves, and its faster time counts.
Each pair makes its rounds in a row, as in training, after as many to warm up: the heap takes three to stop growing.
With a group of one they need the same little memory, and so they can take turns, which evens out the machine's drift.
"""

import functools
from collections.abc import Callable
from typing import cast

from benchmarks.loops import opened
from benchmarks.timing import medians
from modeling.kinds.chat.render import Turn
from modeling.kinds.chat.request import ChatRequest
from modeling.kinds.samples import PROSE
from train.loop.step import Loop
from train.recipes.rl.recipe import RlRecipe, RlRow

SHAPES = {(256, 16, 8): 3, (256, 8, 32): 1, (4, 16, 1): 25}  # prompt, reply and group: the rounds
ONE_PASS = 1 << 30


def sample(loop: Loop, prompt: int, reply: int, group: int) -> list[RlRow]:
    model = loop.recipe.model
    model.engine.memory.clear()
    request = ChatRequest(model.renderer.tokens(PROSE.read_text())[:prompt], reply, samples=group, n=group, seed=0)
    [done] = model.generate([request])
    # Each reply gets a first token of its own, so that only the prompt is shared, and is filled to its length.
    replies = [
        (100 + index, *found.path[prompt + 1 :], *[100] * reply)[:reply] for index, found in enumerate(done.replies)
    ]
    turns = [Turn(request.prompt + tokens, prompt) for tokens in replies]
    return [RlRow(input={}, fields={}, turns=turns, rewards=list(range(group)))]


def update(loop: Loop, batch: list[RlRow], wave_tokens: int) -> None:
    recipe = cast(RlRecipe, loop.recipe)
    recipe.settings = recipe.settings.with_values({"rl.wave_tokens": wave_tokens})
    loop.state.optimizer.zero_grad()
    loop.parallel.backward(batch)
    loop.state.optimizer.step()


def main() -> None:
    with opened("rl-prefix", "train.lr=0") as prefix, opened("rl-baseline", "train.lr=0") as baseline:
        waves = prefix.plan.settings.rl.wave_tokens
        for shape, rounds in SHAPES.items():
            batch, (prompt, reply, group) = sample(prefix, *shape), shape
            variants: dict[str | int, Callable[[], object]] = {"sampling": functools.partial(sample, prefix, *shape)}
            variants["prefix"] = functools.partial(update, prefix, batch, waves)
            tries_one_pass = waves < group * (prompt + reply) < 4 * waves  # beyond that, memory runs out
            sizes = (waves, ONE_PASS) if tries_one_pass else (waves,)
            variants |= {size: functools.partial(update, baseline, batch, size) for size in sizes}
            times: dict[str | int, float] = {}
            for together in [variants] if group == 1 else ({name: work} for name, work in variants.items()):
                times |= medians(together, rounds, warmup=min(3, rounds))
            sampling, ours, theirs = times.pop("sampling"), times.pop("prefix"), min(times.values())
            print(
                f"{prompt}/{reply}/{group}: the update takes {ours:.2f} s against {theirs:.2f}: {theirs / ours:.2f}x. "
                f"With {sampling:.2f} s of sampling: {(theirs + sampling) / (ours + sampling):.2f}x.",
                flush=True,
            )


if __name__ == "__main__":
    main()
