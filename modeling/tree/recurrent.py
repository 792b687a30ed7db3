"""Recurrent layers ignore masks, so inside them the paths of a tree run apart. All else stays shared."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from modeling.tree.packing import Tree

if TYPE_CHECKING:
    from modeling.tree.attention import TreePass


class Leaves:
    """Holds the root-to-leaf paths of a tree as padded batches, each of paths within a factor two in length."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        buckets = defaultdict(list)
        for row in tree.leaves():
            buckets[len(row).bit_length()].append(row)
        # The padding repeats a path's last token. It comes after the path, so it changes nothing in it.
        padded = [
            np.stack([np.pad(row, (0, max(map(len, rows)) - len(row)), "edge") for row in rows])
            for rows in buckets.values()
        ]
        _, first = np.unique(np.concatenate([batch.ravel() for batch in padded]), return_index=True)
        self.batches = [torch.as_tensor(batch, device=device) for batch in padded]
        self.first = torch.as_tensor(first, device=device)  # where each token of the tree first occurs


def run_paths_apart(decoder: nn.Module) -> bool:
    """Teaches each Gated DeltaNet layer of `decoder` to take a tree. Returns whether there is one."""
    layers = [module for module in decoder.modules() if type(module).__name__.endswith("GatedDeltaNet")]
    for layer in layers:
        layer.forward = _over_leaves.__get__(layer)
    return bool(layers)


def _over_leaves(layer: nn.Module, hidden_states: Tensor, *, tree: "TreePass", **_: object) -> Tensor:
    leaves = tree.leaves
    assert leaves
    outputs = [type(layer).forward(layer, hidden_states[0, batch]).flatten(0, 1) for batch in leaves.batches]
    return torch.cat(outputs)[leaves.first][None]
