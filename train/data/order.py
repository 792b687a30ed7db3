"""Which rows are held out, and which a step sees. Both follow from the seed and the step alone."""

import functools

import numpy as np

MAX_HELD_OUT = 1000


def hold_out(rows: int, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the training rows and of the validation rows."""
    held = min(MAX_HELD_OUT, max(1, round(rows * share)))
    order = np.random.default_rng([seed, 0]).permutation(rows)
    return np.sort(order[held:]), np.sort(order[:held])


def batch_at(position: int, size: int, rows: int, seed: int) -> np.ndarray:
    """Returns `size` rows from `position` in an endless chain of shuffled epochs, so that every batch is full."""
    epochs, places = np.divmod(np.arange(position, position + size), rows)
    return np.array([_epoch(rows, seed, int(epoch))[place] for epoch, place in zip(epochs, places, strict=True)])


@functools.lru_cache(maxsize=2)
def _epoch(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, epoch]).permutation(rows)


def share_out(count: int, workers: int, rank: int, most: int) -> list[np.ndarray]:
    """Returns a worker's part of `count` rows, in pieces of at most `most`.

    All workers get the same number of pieces, some perhaps empty, since each piece is a collective step.
    """
    shares = np.array_split(np.arange(count), workers)
    return np.array_split(shares[rank], -(-len(shares[0]) // most))
