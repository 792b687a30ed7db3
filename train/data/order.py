"""Which rows are held out, and which a step sees. The one follows from the rows, the other from the seed."""

import functools

import numpy as np

MAX_HELD_OUT = 1000


def hold_out(keys: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the training rows and of the validation rows.

    A row's side depends on its own key alone, so a file that has grown trains on no row that was held out before.
    Past `MAX_HELD_OUT`, held-out rows are therefore on neither side. Only a file so small that one side would be empty
    moves a key across.
    """
    if (lowest := keys.min()) == (highest := keys.max()):
        return hold_out_at_random(len(keys), share, seed=0)
    is_held = ((keys < share * 2**64) | (keys == lowest)) & (keys != highest)
    held = np.flatnonzero(is_held)
    return np.flatnonzero(~is_held), np.sort(held[np.argsort(keys[held], kind="stable")[:MAX_HELD_OUT]])


def hold_out_at_random(rows: int, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Splits as runs of format 1 do."""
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
