"""`python -m benchmarks.heads BANKING77_FOLDER WORK [HEAD...]`: both heads on options that differ in every row.

Each row asks which of four messages has the intent of a fifth. The test rows are made of the test file's messages.
"""

import csv
import json
import random
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import servers

ROWS = {"train": 1650, "test": 400}
MOST_WORDS = 10


def write_task(source: Path, count: int, to: Path) -> Path:
    messages, chance = defaultdict[str, list[str]](list), random.Random(0)
    with source.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if len(words := row["text"].split()) <= MOST_WORDS:
                messages[row["category"]].append(" ".join(words))
    intents, lines = sorted(name for name, texts in messages.items() if texts[1:]), []
    for _ in range(count):
        own, *others = chance.sample(intents, 4)
        state, right = chance.sample(messages[own], 2)
        options = chance.sample([right, *(chance.choice(messages[other]) for other in others)], 4)
        question = {"type": "choice", "instructions": "Same intent?", "criteria": dict.fromkeys(options)}
        lines.append(json.dumps({"state": state, "questions": {"same": question}, "labels": {"same": right}}))
    to.write_text("\n".join(lines))
    return to


def main(banking77: str, work: str, *heads: str) -> None:
    Path(work).mkdir(parents=True, exist_ok=True)
    for head in heads or ("joint", "readout"):
        files = {
            s: write_task(Path(banking77, f"{s}.csv"), n, Path(work, f"{head}-{s}.jsonl")) for s, n in ROWS.items()
        }
        data = [f"data.{split}={path}" for split, path in files.items()]
        metrics = servers.run(work, "train", *data, f"model.head={head}", "train.epochs=1")["metrics"]
        print(f"{head}: accuracy {metrics['accuracy']:.3f}, beside a guess of {metrics['baseline']:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
