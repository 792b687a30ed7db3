"""`python -m benchmarks.rewards TRAIN.csv TEST.csv`: does a reward model learn, and does best-of-8 gain by one?

Each row of the two tables gives a pair: its own label against another, drawn at random.
"""

import csv
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

import httpx
import transformers

from benchmarks import servers
from benchmarks.loops import opened
from conf.schema import ModelSettings
from train.run.folder import RESULT

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STEPS, TEST_PAIRS = 100, 1000
TOPICS = "film", "restaurant", "hotel", "novel", "phone", "concert", "bus ride", "museum", "video game", "lecture"
ASKS = "Write a short review of a {}.", "What did you think of the {}?", "Describe the last {} that you remember."


def write_pairs(table: str, path: Path, most: int | None = None) -> Path:
    with Path(table).open(newline="", encoding="utf-8-sig") as file:
        rows = [(text, label.replace("_", " ")) for text, label in list(csv.reader(file))[1:]]
    labels, draw = sorted({label for _, label in rows}), random.Random(0)
    pairs = (
        {"prompt": text, "chosen": label, "rejected": draw.choice([other for other in labels if other != label])}
        for text, label in draw.sample(rows, most or len(rows))
    )
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path


def ranking(train: str, test: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        files = (
            write_pairs(train, Path(scratch, "train.jsonl")),
            write_pairs(test, Path(scratch, "test.jsonl"), TEST_PAIRS),
        )
        settings = f"data.train={files[0]}", f"data.test={files[1]}", "data.holdout=0.02", f"train.steps={STEPS}"
        with opened("reward", *settings, "train.batch_size=16") as loop:
            loop.train({"worker": "benchmark"})
            print(f"{loop.run.read(RESULT)['metrics']['accuracy']:.1%} of {TEST_PAIRS} test pairs are ranked right.")


def best_of() -> None:
    """The replies are scored again here, by transformers' own pipeline, and without their prompts."""
    judge = transformers.pipeline("text-classification", SENTIMENT, top_k=None)
    with servers.seatrial(ModelSettings.base, "kind=chat", f"chat.reward={SENTIMENT}") as url:
        for samples in (1, 8):
            chances = []
            for seed, prompt in enumerate(ask.format(topic) for topic in TOPICS for ask in ASKS):
                body = {"model": "bench", "messages": [{"role": "user", "content": prompt}], "max_tokens": 32}
                reply = httpx.post(
                    f"{url}/v1/chat/completions", json=body | {"best_of": samples, "seed": seed}, timeout=60
                )
                [scores] = judge([reply.json()["choices"][0]["message"]["content"]])
                chances.append(next(found["score"] for found in scores if found["label"] == "POSITIVE"))
            error = statistics.stdev(chances) / len(chances) ** 0.5
            print(f"best_of={samples}: P(positive) is {statistics.fmean(chances):.2f} ± {error:.2f}.")


if __name__ == "__main__":
    ranking(*sys.argv[1:])
    best_of()
