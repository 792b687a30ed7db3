"""Where to say yes, and when to leave an answer to a person. Both are fitted on held-out rows."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from train.recipes.decision.quality import Prediction

GRID = sorted(np.arange(1, 20) / 20, key=lambda threshold: abs(threshold - 0.5))  # a tie goes to the nearest to a half
LEAST_POSITIVES = 10  # a label with fewer gets the threshold of all labels together
SHOWN_POINTS = 20


@dataclass(frozen=True)
class CoveragePoint:
    coverage: float  # the share of answers that are kept, the surest first
    accuracy: float  # of those
    min_probability: float


def yes_thresholds(predictions: list[Prediction]) -> dict[str, float]:
    """Returns, for each yes/no question, the probability from which a yes gives the best F1."""
    groups = defaultdict(list)
    for prediction in predictions:
        groups[prediction.question].append(prediction)
    common = _best_threshold(predictions)
    return {
        name: _best_threshold(group) if sum(p.truth == "true" for p in group) >= LEAST_POSITIVES else common
        for name, group in groups.items()
    }


def _best_threshold(predictions: list[Prediction]) -> float:
    yes, truth = np.array([p.probabilities[0] for p in predictions]), np.array([p.truth == "true" for p in predictions])
    return float(max(GRID, key=lambda at: (truth & (yes >= at)).sum() / max(1, truth.sum() + (yes >= at).sum())))


def _kept(predictions: list[Prediction]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each distinct probability from the top, how many answers have at least that, and how many are right."""
    sure, right = np.array([(p.probability, p.answer == p.truth) for p in predictions]).T
    values, places = np.unique(-sure, return_inverse=True)
    return -values, np.bincount(places).cumsum(), np.bincount(places, right).cumsum()


def coverage(predictions: list[Prediction]) -> list[CoveragePoint]:
    least, kept, right = _kept(predictions)
    shown = np.unique(kept.searchsorted(np.arange(1, SHOWN_POINTS + 1) * kept[-1] / SHOWN_POINTS))
    return [CoveragePoint(float(kept[i] / kept[-1]), float(right[i] / kept[i]), float(least[i])) for i in shown[::-1]]


def cutoffs(predictions: list[Prediction]) -> list[list[float]]:
    """Returns pairs of an accuracy and the least probability that reaches it.

    Each accuracy is one standard error below the measured one (Wilson's bound), since a cutoff that only just passes
    on these rows would fall short on new ones half the time.
    """
    least, kept, right = _kept(predictions)
    assured = (right + 0.5 - np.sqrt(right * (1 - right / kept) + 0.25)) / (kept + 1)
    pairs: list[list[float]] = []
    for accuracy, probability in zip(
        (np.floor(assured * 1000) / 1000)[::-1].tolist(), least[::-1].tolist(), strict=True
    ):
        if not pairs or accuracy > pairs[-1][0]:
            pairs.append([accuracy, probability if pairs else 0.0])
    return pairs
