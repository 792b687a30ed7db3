"""`python -m benchmarks.tree TABLE`: what the prefix tree and the option cache save on a table with many labels.

The baseline computes each row by itself. A row's own paths still share their prefixes, which favours it.
"""

import sys
from collections.abc import Sequence

import torch

from benchmarks.loops import opened
from benchmarks.timing import medians, seconds
from conf.schema import EngineSettings
from modeling.folder.source import open_source
from modeling.kinds.lookup import load_model, uncached
from train.data.order import batch_at
from train.data.staging import Row


@torch.no_grad()
def requests(model: str, rows: Sequence[Row]) -> None:
    warm, cold = (load_model(open_source(model), "decision", engine) for engine in (EngineSettings(), uncached()))
    answers: dict[str, list[torch.Tensor]] = {"warm": [], "cold": []}

    def ask(name: str) -> None:
        model = warm if name == "warm" else cold
        answers[name] += model.outputs([model.encode(rows[len(answers[name])]["input"])])

    times = medians({"warm": lambda: ask("warm"), "cold": lambda: ask("cold")}, rounds=len(rows) - 1)
    gap = (torch.stack(answers["warm"]) - torch.stack(answers["cold"])).abs().max()
    print(
        f"A request: {1000 * times['warm']:.0f} ms warm, {1000 * times['cold']:.0f} ms with no cache: "
        f"{times['cold'] / times['warm']:.1f}x. Probabilities differ by {gap:.1g} at most."
    )


def main(table: str) -> None:
    with opened("decision", f"data.train={table}") as loop:
        loop.step()  # an adapter starts at zero, where half of its gradient is zero too
        rows = loop.rows["train"].read(batch_at(0, loop.settings.batch_size, len(loop.rows["train"]), seed=1))

        def backward(pieces: Sequence[Sequence[Row]]) -> tuple[float, torch.Tensor]:
            loop.state.optimizer.zero_grad()
            taken = seconds(lambda: [loop.recipe(piece)["loss"].backward() for piece in pieces])
            gradients = (parameter.grad for parameter in loop.state.parameters.values())
            return taken, torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])

        (tree_s, tree), (apart_s, apart) = backward([rows]), backward([[row] for row in rows])
        print(
            f"A step of {len(rows)} rows: {tree_s:.1f} s as one tree, {apart_s:.1f} s row by row: "
            f"{apart_s / tree_s:.1f}x. The gradients differ by {(tree - apart).norm() / apart.norm():.1g} (relative)."
        )
        loop.plan = loop.plan.resized(loop.settings.batch_size, steps=1)
        loop.rows["validation"] = loop.rows["validation"].select([0])
        loop.train({"worker": "benchmark"})
        requests(f"{loop.run.location}/model", rows[:12])


if __name__ == "__main__":
    main(*sys.argv[1:])
