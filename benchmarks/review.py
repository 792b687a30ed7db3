"""`python -m benchmarks.review BANKING77_FOLDER WORK [SETTING...]`: whether a model knows when not to answer.

It trains without 15 of the intents, and labels the whole test file with `seatrial predict`.
"""

import csv
import random
import sys
import tempfile
from pathlib import Path

import pandas
from sklearn.metrics import roc_auc_score

from benchmarks import servers

LEFT_OUT, MIN_ACCURACY = 15, 0.97


def train(banking77: str, work: str, *settings: str) -> tuple[str, list[str]]:
    """Returns the model's folder, and the intents that it has not seen."""
    rows = pandas.read_csv(Path(banking77, "train.csv"))
    unseen = random.Random(0).sample(sorted(set(rows.category)), LEFT_OUT)
    Path(work).mkdir(parents=True, exist_ok=True)
    rows[~rows.category.isin(unseen)].to_csv(known := Path(work, "known.csv"), index=False, quoting=csv.QUOTE_ALL)
    trained = servers.run(work, "train", f"data.train={known}", f"decision.min_accuracy={MIN_ACCURACY}", *settings)
    return trained["model"], unseen


def main(banking77: str, work: str, *settings: str) -> None:
    model, unseen = train(banking77, work, *settings)
    with tempfile.TemporaryDirectory() as scratch:
        servers.run(work, "predict", model, f"{banking77}/test.csv", out := f"{scratch}/labelled.csv")
        rows = pandas.read_csv(out)
    is_new, is_right = rows.category.isin(unseen), rows.category == rows.predicted_category
    kept, probability = ~rows.needs_review, rows.predicted_category_probability
    figures = {
        "accuracy on the trained intents": is_right[~is_new].mean(),
        "AUROC of novelty": roc_auc_score(is_new, rows.novelty),
        "AUROC of the top probability": roc_auc_score(is_new, -probability),
        "share of the trained intents that is kept": kept[~is_new].mean(),
        "accuracy of those": is_right[kept & ~is_new].mean(),
        "share of the other intents that is marked": 1 - kept[is_new].mean(),
    }
    print("\n".join(f"{name}: {value:.3f}" for name, value in figures.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
