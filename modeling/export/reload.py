"""The reload check: a saved model must give the outputs that its manifest records."""

from collections.abc import Sequence
from pathlib import Path

import torch

from conf.body import Body
from conf.errors import CheckError
from modeling.folder.manifest import Example
from modeling.folder.source import open_source
from modeling.kinds.base import Model
from modeling.kinds.lookup import load_model, uncached

TOLERANCE = 1e-4
EXAMPLES = 4
NUMBERS = 256  # a larger output is sampled


def record_examples(model: Model, bodies: Sequence[Body]) -> list[Example]:
    return [
        {"input": body, "output": [_sampled(row) for row in model.outputs([model.encode(body)])]}
        for body in bodies[:EXAMPLES]
    ]


def _sampled(output: torch.Tensor) -> list[float]:
    """Returns some of the output's numbers.

    A large output adds each row's peak, since most probabilities are near zero.
    """
    parts = [output, output.amax(-1)] if output.numel() > NUMBERS else [output]
    return [number for part in parts for number in part.flatten()[:: -(-part.numel() // NUMBERS)].tolist()]


def check_reload(folder: Path, activations: str) -> float:
    """Returns the largest difference. It proves something only in a process that never held the model."""
    source = open_source(folder)
    assert source.manifest, "only Seatrial's own folders record examples"
    stored = source.manifest.examples
    model = load_model(source, source.manifest.kind, uncached(activations))
    fresh = record_examples(model, [example["input"] for example in stored])
    before, after = (torch.tensor([p for e in side for row in e["output"] for p in row]) for side in (stored, fresh))
    difference = (before - after).abs().max().item()
    if not difference <= TOLERANCE:
        raise CheckError(f"Reloaded, {folder} gives outputs {difference:.2g} off; the limit is {TOLERANCE:g}.")
    return difference
