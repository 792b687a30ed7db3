"""How good, and how well calibrated, a decision model's probabilities are."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from modeling.kinds.decision.model import DecisionModel
from modeling.kinds.decision.request import parse_questions
from train.data.decisions import DecisionRow
from train.data.staging import Rows

BINS = 15
BATCH_ROWS = 64
TEMPERATURES = 0.25, 20.0  # a few rows, all right, would otherwise drive it to zero
TINY = 1e-30
FEW_ANSWERS = 10  # a question with fewer has no commonest label of its own


@dataclass(frozen=True, slots=True)
class Prediction:
    question: str
    options: tuple[str, ...]
    target: np.ndarray
    probabilities: np.ndarray
    threshold: float | None = None  # of a yes
    is_novel: bool | None = None  # of its state, where the model can tell

    @property
    def _chosen(self) -> int:
        return int(self.probabilities.argmax() if self.threshold is None else self.probabilities[0] < self.threshold)

    @property
    def answer(self) -> str:
        return self.options[self._chosen]

    @property
    def probability(self) -> float:
        return float(self.probabilities[self._chosen])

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


def predict(model: DecisionModel, rows: Sequence[DecisionRow]) -> list[Prediction]:
    batch = [model.encode(row["input"]) for row in rows]
    outputs, novelties = model.read(batch)
    found, predictions = iter(outputs), []
    for row, encoded, novelty in zip(rows, batch, novelties, strict=True):
        for target, question in zip(targets(row), encoded.request.questions.values(), strict=True):
            threshold, is_novel = model.encode.trained.threshold(question), None if novelty is None else novelty > 1
            predictions.append(Prediction(*target, next(found).numpy(), threshold, is_novel))
    return predictions


def predict_all(model: DecisionModel, rows: Rows[DecisionRow]) -> list[Prediction]:
    return [prediction for batch in rows.batches(BATCH_ROWS) for prediction in predict(model, batch)]


def metrics(predictions: list[Prediction]) -> dict[str, float]:
    """Returns means over all answers. `micro_f1` counts the true side of yes/no questions, if there are any."""
    result = {
        "accuracy": float(np.mean([p.answer == p.truth for p in predictions])),
        "baseline": baseline(predictions),
        "nll": float(np.mean([-p.target @ np.log(p.probabilities + TINY) for p in predictions])),
        "brier": float(np.mean([np.square(p.probabilities - p.target).sum() for p in predictions])),
        "ece": sum(b.answers * abs(b.accuracy - b.confidence) for b in reliability(predictions)) / len(predictions),
        "answers": len(predictions),
    }
    if nouls := [p for p in predictions if p.options == ("true", "false")]:
        hits = sum(p.answer == p.truth == "true" for p in nouls)
        result["micro_f1"] = 2 * hits / max(1, 2 * hits + sum(p.answer != p.truth for p in nouls))
    return result


def baseline(predictions: list[Prediction]) -> float:
    """Returns the accuracy of guessing each question's commonest label, or its commonest place among the options."""
    sizes, groups = Counter(p.question for p in predictions), defaultdict(list)
    for p in predictions:
        groups[p.question if sizes[p.question] >= FEW_ANSWERS else len(p.options)].append(p)
    guesses = ((Counter(p.truth for p in own), Counter(p.target.argmax() for p in own)) for own in groups.values())
    return sum(max(*labels.values(), *places.values()) for labels, places in guesses) / len(predictions)


def doubts(figures: dict[str, float]) -> list[str]:
    """Warns of an accuracy that luck could give to that guess."""
    accuracy, guess = figures["accuracy"], figures["baseline"]
    if accuracy > guess + 2 * math.sqrt(guess * (1 - guess) / figures["answers"]):
        return []
    return [
        f"The model's accuracy of {accuracy:.3f} is not clearly better than the {guess:.3f} of always guessing the "
        "commonest label: check the labels, or train on more rows or for more epochs."
    ]


def reliability(predictions: list[Prediction]) -> list[ReliabilityBin]:
    """Returns accuracy against the probability of the chosen answer, in equal bins."""
    confidence = np.array([p.probability for p in predictions])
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
