"""The picture that `seatrial bench` saves beside its report."""

from pathlib import Path

from matplotlib.figure import Figure

from modeling.bench.measure import Measurement


def latencies(results: dict[str, Measurement], path: Path) -> Path:
    sizes = list(next(iter(results.values())).batches)
    figure = Figure(figsize=(4 * len(sizes) + 3, 3.6), layout="constrained")
    *panels, memory = figure.subplots(1, len(sizes) + 1)
    for panel, size in zip(panels, sizes, strict=True):
        for name, result in results.items():
            panel.ecdf(result.batches[size].latencies_ms, label=name)
        panel.set(title=f"batch {size}", xlabel="ms for a batch", ylabel="share of batches", xlim=(0, None))
        panel.legend()
    colours = [f"C{index}" for index in range(len(results))]
    memory.bar(list(results), [result.memory["weight_bytes"] / 2**20 for result in results.values()], color=colours)
    memory.set(title="weights in memory", ylabel="MiB")
    figure.savefig(path, dpi=130)
    return path
