"""The pictures that `seatrial eval` saves beside its report."""

from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from modeling.kinds.image.report import MethodFigures
from train.recipes.decision.quality import ReliabilityBin


def reliability(bins: list[ReliabilityBin], path: Path) -> Path:
    figure = Figure(figsize=(4.5, 5.5), layout="constrained")
    curve, counts = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    confidence = [row.confidence for row in bins]
    curve.plot([0, 1], [0, 1], color="grey", linestyle="--", label="perfectly calibrated")
    curve.plot(confidence, [row.accuracy for row in bins], marker="o", label="this model")
    curve.set(ylabel="share of answers that are right", xlim=(0, 1.02), ylim=(0, 1.02))
    curve.legend(loc="upper left")
    counts.bar(confidence, [row.answers for row in bins], width=0.03, log=True)
    counts.set(xlabel="probability given to the answer", ylabel="answers")
    figure.savefig(path, dpi=130)
    return path


def curve(points: list[dict[str, float]], path: Path) -> Path:
    """Plots the second figure of each point against its first."""
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    panel, (across, up, *_) = figure.subplots(), points[0]
    panel.plot([point[across] for point in points], [point[up] for point in points], marker="o")
    panel.set(xlabel=across, ylabel=up)
    panel.grid(alpha=0.3)
    figure.savefig(path, dpi=130, format="png")
    return path


def time_against_error(methods: list[MethodFigures], path: Path) -> Path:
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    panel, (teacher, *others) = figure.subplots(), methods
    for name in dict.fromkeys(row.method for row in others):
        panel.plot(*zip(*((r.ms, r.mse) for r in others if r.method == name), strict=True), "o-", label=name)
    panel.axvline(teacher.ms, color="grey", linestyle="--", label=f"the teacher's {teacher.steps} steps")
    panel.set(xlabel="ms a picture", ylabel="mean squared error from the teacher", yscale="log", xlim=(0, None))
    panel.legend()
    figure.savefig(path, dpi=130)
    return path


def grid(rows: dict[str, Tensor], path: Path, columns: int = 10) -> Path:
    """Draws the pictures. Each row's pictures are [count, height, width, channels], from the same prompts and seeds."""
    figure = Figure(figsize=(9, 0.8 * len(rows)), layout="constrained")
    for panel, (name, pictures) in zip(figure.subplots(len(rows), squeeze=False).flat, rows.items(), strict=True):
        panel.imshow(pictures[:columns].transpose(0, 1).flatten(1, 2), cmap="gray", vmin=0, vmax=1)
        panel.set(xticks=[], yticks=[])
        panel.set_ylabel(name, rotation=0, ha="right", va="center")
    figure.savefig(path, dpi=110)
    return path
