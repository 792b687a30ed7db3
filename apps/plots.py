"""The pictures that commands save beside their reports."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def reliability(bins: list[dict[str, float]], path: Path) -> Path:
    figure = Figure(figsize=(4.5, 5.5), layout="constrained")
    curve, counts = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    confidence = [row["confidence"] for row in bins]
    curve.plot([0, 1], [0, 1], color="grey", linestyle="--", label="perfectly calibrated")
    curve.plot(confidence, [row["accuracy"] for row in bins], marker="o", label="this model")
    curve.set(ylabel="share of answers that are right", xlim=(0, 1.02), ylim=(0, 1.02))
    curve.legend(loc="upper left")
    counts.bar(confidence, [row["answers"] for row in bins], width=0.03, log=True)
    counts.set(xlabel="probability given to the answer", ylabel="answers")
    figure.savefig(path, dpi=130)
    return path


def latencies(results: dict[str, Any], path: Path) -> Path:
    sizes = list(next(iter(results.values()))["batches"])
    figure = Figure(figsize=(4 * len(sizes) + 3, 3.6), layout="constrained")
    *panels, memory = figure.subplots(1, len(sizes) + 1)
    for panel, size in zip(panels, sizes, strict=True):
        for name, result in results.items():
            panel.ecdf(result["batches"][size]["latencies_ms"], label=name)
        panel.set(title=f"batch {size}", xlabel="ms for a batch", ylabel="share of batches", xlim=(0, None))
        panel.legend()
    colours = [f"C{index}" for index in range(len(results))]
    memory.bar(list(results), [result["weight_bytes"] / 2**20 for result in results.values()], color=colours)
    memory.set(title="weights in memory", ylabel="MiB")
    figure.savefig(path, dpi=130)
    return path


def time_against_error(methods: list[dict[str, Any]], path: Path) -> Path:
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    panel, (teacher, *others) = figure.subplots(), methods
    for name in dict.fromkeys(row["method"] for row in others):
        panel.plot(*zip(*((r["ms"], r["mse"]) for r in others if r["method"] == name), strict=True), "o-", label=name)
    panel.axvline(teacher["ms"], color="grey", linestyle="--", label=f"the teacher's {teacher['steps']} steps")
    panel.set(xlabel="ms a picture", ylabel="mean squared error from the teacher", yscale="log", xlim=(0, None))
    panel.legend()
    figure.savefig(path, dpi=130)
    return path


def grid(rows: dict[str, Any], path: Path, columns: int = 10) -> Path:
    """Each row's pictures are [count, height, width, channels], from the same prompts and seeds."""
    figure = Figure(figsize=(9, 0.8 * len(rows)), layout="constrained")
    for panel, (name, pictures) in zip(figure.subplots(len(rows), squeeze=False).flat, rows.items(), strict=True):
        panel.imshow(pictures[:columns].transpose(0, 1).flatten(1, 2), cmap="gray", vmin=0, vmax=1)
        panel.set(xticks=[], yticks=[])
        panel.set_ylabel(name, rotation=0, ha="right", va="center")
    figure.savefig(path, dpi=110)
    return path
