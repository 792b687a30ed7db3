"""What training and `seatrial eval` say of a decision model's answers, beyond their means."""

from dataclasses import asdict

import numpy as np

from modeling.kinds.decision.model import DecisionModel
from train.recipes.base import Findings
from train.recipes.decision import quality, thresholds


def findings(model: DecisionModel, predictions: list[quality.Prediction]) -> Findings:
    warnings, figures = quality.doubts(quality.metrics(predictions)), {}
    if judged := [p.is_novel for p in predictions if p.is_novel is not None]:  # the rows that set its limit are not
        figures["unfamiliar"] = float(np.mean(judged))
    if (cutoff := model.cutoff) is not None:
        kept = [p.answer == p.truth for p in predictions if p.probability >= cutoff and not p.is_novel]
        figures["kept"] = len(kept) / len(predictions)
        if kept:
            figures |= {"min_probability": cutoff, "kept_accuracy": float(np.mean(kept))}
        else:
            warnings.append("No answer is sure enough for decision.min_accuracy: lower it, or hold out more rows.")
    return Findings(figures, {"coverage": [asdict(point) for point in thresholds.coverage(predictions)]}, warnings)
