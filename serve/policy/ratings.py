"""Bradley-Terry ratings from votes. A thumb is a game against an opponent fixed at 1000."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

Tally = Mapping[tuple[str | None, str | None], int]  # (winner, loser) -> votes; None is the fixed opponent

ANCHOR, ELO = 1000.0, 400 / math.log(10)  # Elo points for one unit of log-odds
PRIOR_SD = 2.0  # in log-odds: keeps a model that has won every vote finite
GAP_SD = 0.5  # the size of gap, in log-odds, that the sequential test is quickest to find


@dataclass(frozen=True)
class Rating:
    """Holds a row of the leaderboard, on the Elo scale."""

    id: str
    rating: float
    low: float  # these two bound its 95% interval
    high: float
    votes: int
    thumbs_up: int
    thumbs_down: int
    thumbs_up_rate: float | None
    thumbs_up_error: float | None


@dataclass(frozen=True)
class Ratings:
    ids: list[str]
    strength: np.ndarray  # log-odds against the fixed opponent
    covariance: np.ndarray
    tally: Tally

    def gap(self, better: str, worse: str) -> tuple[float, float]:
        """Returns the difference in strength, and its variance."""
        contrast = np.array([(id == better) - (id == worse) for id in self.ids])
        return float(contrast @ self.strength), float(contrast @ self.covariance @ contrast)

    def rows(self) -> list[Rating]:
        """Returns the leaderboard, best first."""
        count, strength, covariance = len(self.ids), self.strength, self.covariance
        if not any(None in pair for pair in self.tally):  # preferences only fix differences: centre on 1000
            centre = np.eye(count) - 1 / count
            strength, covariance = centre @ strength, centre @ covariance @ centre
        rows = []
        for id, mean, variance in zip(self.ids, strength, covariance.diagonal(), strict=True):
            up, down = self.tally.get((id, None), 0), self.tally.get((None, id), 0)
            rating, margin = ANCHOR + ELO * float(mean), 1.96 * ELO * math.sqrt(max(variance, 0))
            rate = up / (up + down) if up + down else None
            error = None if rate is None else math.sqrt(rate * (1 - rate) / (up + down))
            votes = sum(count for pair, count in self.tally.items() if id in pair)
            rows.append(Rating(id, rating, rating - margin, rating + margin, votes, up, down, rate, error))
        return sorted(rows, key=lambda row: -row.rating)


def fit(tally: Tally) -> Ratings:
    """Returns the posterior's mode by Newton's method, and its curvature there."""
    ids = sorted({id for pair in tally for id in pair if id})
    games = np.array([[(id == winner) - (id == loser) for id in ids] for winner, loser in tally], dtype=float)
    votes, strength = np.array(list(tally.values())), np.zeros(len(ids))
    for _ in range(100):
        won = expit(games @ strength)
        curvature = games.T * (votes * won * (1 - won)) @ games + np.eye(len(ids)) / PRIOR_SD**2
        step = np.linalg.solve(curvature, games.T @ (votes * (1 - won)) - strength / PRIOR_SD**2)
        strength += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-8:
            break
    return Ratings(ids, strength, np.linalg.inv(curvature), tally)


def underperformers(ratings: Ratings, live: Collection[str], alpha: float) -> dict[str, str]:
    """Returns the live submissions that are worse than the best live one beyond doubt, each with the reason.

    The test is Robbins' normal mixture: however often it is looked at, the likelihood ratio of two
    equal models passes 1 / alpha with probability alpha at most. Alpha is split over all pairs.
    """
    rated = [id for id in ratings.ids if id in live]
    if len(rated) < 2 or not alpha:
        return {}
    best = max(rated, key=lambda id: ratings.strength[ratings.ids.index(id)])
    threshold = math.log(math.comb(len(rated), 2) / alpha)
    reasons = {}
    for id in set(rated) - {best}:
        gap, variance = ratings.gap(best, id)
        information = GAP_SD**2 / variance
        if (gap**2 / variance * information / (1 + information) - math.log1p(information)) / 2 > threshold:
            margin = ELO * math.sqrt(variance)
            reasons[id] = f"Underperforming: votes rate it {ELO * gap:.0f} ± {margin:.0f} Elo below {best}."
    return reasons
