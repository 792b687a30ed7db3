"""The tokens that one forward pass computes, and where it finds the keys and values that they attend to."""

import functools
from dataclasses import dataclass

import numpy as np

from modeling.tree.packing import Tree
from modeling.tree.recurrent import Recurrence
from quant.checks import require

UNUSED = -1  # the slot of a place that no token has taken yet


@dataclass(frozen=True, eq=False)
class Layout:
    """Holds places in depth-first order: place j is an ancestor of place i, or i itself, if j <= i < ends[j]."""

    slots: np.ndarray  # [places], the row of the keys and values that holds each token
    positions: np.ndarray  # [places]
    ends: np.ndarray  # [places]

    def __len__(self) -> int:
        return len(self.slots)

    def seen_from(self, first: int, last: int) -> np.ndarray:
        """Returns the taken places that a query between `first` and `last` may attend to."""
        return np.flatnonzero((self.ends[: last + 1] > first) & (self.slots[: last + 1] != UNUSED))


@dataclass(frozen=True)
class Batch:
    tokens: np.ndarray  # [fresh tokens]
    fresh: np.ndarray  # [fresh tokens], their places in `layout`, ascending
    layout: Layout
    # In a decode step, each token's path is two runs of places. The three rows of `runs` [3, fresh tokens] are the
    # prompt's first place, the prompt's length, and the reply's first place.
    runs: np.ndarray | None = None
    recurrence: Recurrence | None = None  # for a model with recurrent layers

    @classmethod
    def of(cls, tree: Tree, fresh: np.ndarray | None = None, slots: np.ndarray | None = None) -> "Batch":
        """Returns a batch of the tree. By default every token is computed, and its slot is its place in the tree."""
        everything = np.arange(len(tree))
        fresh = everything if fresh is None else fresh
        layout = Layout(everything if slots is None else slots, tree.positions, tree.ends)
        return cls(tree.tokens[fresh], fresh, layout)

    def __len__(self) -> int:
        return len(self.fresh)

    @property
    def positions(self) -> np.ndarray:
        return self.layout.positions[self.fresh]

    @property
    def targets(self) -> np.ndarray:
        """Returns the slots that the fresh tokens' keys and values go to."""
        return self.layout.slots[self.fresh]

    @functools.cached_property
    def slot_count(self) -> int:
        """Returns how many rows the keys and values must have. It refuses indices that would lead a kernel astray."""
        slots, ends, fresh, places = self.layout.slots, self.layout.ends, self.fresh, len(self.layout)
        require(slots.shape == ends.shape == self.layout.positions.shape == (places,), "a layout's arrays must match")
        require(fresh.shape == self.tokens.shape == (len(fresh),) and len(fresh), "each fresh token needs one place")
        require(fresh[0] >= 0 and fresh[-1] < places and (fresh[:-1] <= fresh[1:]).all(), "places must ascend")
        require((ends > np.arange(places)).all() and ends.max() <= places, "a subtree must end after its root")
        require(slots.min() >= UNUSED and self.targets.min() >= 0, "each fresh token needs a slot")
        return int(slots.max()) + 1

    def padded(self, size: int) -> "Batch":
        """Repeats the last token. Each copy computes the same values and writes them to the same slot."""
        rows = np.minimum(np.arange(size), len(self) - 1)
        return Batch(
            self.tokens[rows], self.fresh[rows], self.layout, None if self.runs is None else self.runs[:, rows]
        )
