"""How good, and how well calibrated, a decision model's probabilities are."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from modeling.kinds.base import Model
from modeling.kinds.decision.request import parse_questions
from train.data.decisions import DecisionRow
from train.data.staging import Rows

BINS = 15
BATCH_ROWS = 64
TEMPERATURES = 0.25, 20.0  # a few rows, all right, would otherwise drive it to zero
TINY = 1e-30


@dataclass(frozen=True, slots=True)
class Prediction:
    question: str
    options: tuple[str, ...]
    target: np.ndarray
    probabilities: np.ndarray

    @property
    def answer(self) -> str:
        return self.options[self.probabilities.argmax()]

    @property
    def truth(self) -> str:
        return self.options[self.target.argmax()]

    def at(self, temperature: float) -> "Prediction":
        return replace(self, probabilities=softmax(np.log(self.probabilities + TINY) / temperature))


@dataclass(frozen=True)
class ReliabilityBin:
    confidence: float  # the mean probability of the chosen answers
    accuracy: float
    answers: int


@dataclass(frozen=True)
class Confusion:
    question: str
    truth: str
    answer: str
    count: int


@functools.lru_cache(maxsize=1024)
def _shared(options: tuple[str, ...]) -> tuple[str, ...]:
    return options


def targets(row: DecisionRow) -> Iterator[tuple[str, tuple[str, ...], np.ndarray]]:
    """Yields each question of the row with its name, its options and their target probabilities."""
    for name, question in parse_questions(row["input"]["questions"]).items():
        target = [row["targets"][name].get(option, 0.0) for option in question.criteria]
        yield name, _shared(tuple(question.criteria)), np.array(target, dtype=np.float32)


def predict(model: Model, rows: Sequence[DecisionRow]) -> list[Prediction]:
    outputs = model.outputs([model.encode(row["input"]) for row in rows])
    expected = (target for row in rows for target in targets(row))
    return [Prediction(*target, output.numpy()) for target, output in zip(expected, outputs, strict=True)]


def predict_all(model: Model, rows: Rows[DecisionRow]) -> list[Prediction]:
    return [prediction for batch in rows.batches(BATCH_ROWS) for prediction in predict(model, batch)]


def metrics(predictions: list[Prediction]) -> dict[str, float]:
    """Returns means over all answers. `micro_f1` counts the true side of yes/no questions, if there are any."""
    result = {
        "accuracy": float(np.mean([p.answer == p.truth for p in predictions])),
        "nll": float(np.mean([-p.target @ np.log(p.probabilities + TINY) for p in predictions])),
        "brier": float(np.mean([np.square(p.probabilities - p.target).sum() for p in predictions])),
        "ece": sum(b.answers * abs(b.accuracy - b.confidence) for b in reliability(predictions)) / len(predictions),
        "answers": len(predictions),
    }
    if nouls := [p for p in predictions if p.options == ("true", "false")]:
        hits = sum(p.answer == p.truth == "true" for p in nouls)
        result["micro_f1"] = 2 * hits / max(1, 2 * hits + sum(p.answer != p.truth for p in nouls))
    return result


def reliability(predictions: list[Prediction]) -> list[ReliabilityBin]:
    """Returns accuracy against the probability of the chosen answer, in equal bins."""
    confidence = np.array([p.probabilities.max() for p in predictions])
    right = np.array([p.answer == p.truth for p in predictions])
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return [
        ReliabilityBin(float(confidence[at].mean()), float(right[at].mean()), int(at.sum()))
        for at in (bins == index for index in np.unique(bins))
    ]


def by_question(predictions: list[Prediction]) -> dict[str, dict[str, float]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[prediction.question].append(prediction)
    return {name: metrics(group) for name, group in groups.items()}


def confusions(predictions: list[Prediction], most: int = 10) -> list[Confusion]:
    counts = Counter((p.question, p.truth, p.answer) for p in predictions if p.answer != p.truth)
    return [Confusion(*mistake, count) for mistake, count in counts.most_common(most)]


def fit_temperature(predictions: list[Prediction]) -> float:
    """Returns the divisor of the logits that gives the lowest negative log-likelihood."""
    logits = [np.log(p.probabilities + TINY) for p in predictions]

    def nll(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return -sum(p.target @ log_softmax(row * scale) for p, row in zip(predictions, logits, strict=True))

    return float(np.exp(minimize_scalar(nll, bounds=np.log(TEMPERATURES), method="bounded").x))
