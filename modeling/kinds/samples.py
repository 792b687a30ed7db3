"""The sample requests in a model folder. They calibrate it, test its fidelity and load it in a stress check."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import conf
from conf.body import Body
from modeling.kinds.lookup import kind_named

MAX_CALIBRATION, MAX_VALIDATION = 512, 256
FILES = "calibration.jsonl", "validation.jsonl"
SAMPLES = Path(conf.__file__).parent / "samples"
PROSE, PASSAGES = SAMPLES / "prose.txt", SAMPLES / "passages.jsonl"


@dataclass(frozen=True)
class Samples:
    calibration: list[Body]
    validation: list[Body]  # never trained or calibrated on

    @classmethod
    def split(cls, bodies: list[Body]) -> "Samples":
        shuffled = random.Random(0).sample(bodies, len(bodies))
        held = min(MAX_VALIDATION, len(bodies) // 4)
        return cls(shuffled[held : held + MAX_CALIBRATION], shuffled[:held] or shuffled)

    def write(self, folder: Path) -> None:
        for name, bodies in zip(FILES, (self.calibration, self.validation), strict=True):
            (folder / name).write_text("".join(json.dumps(body) + "\n" for body in bodies))


def read_samples(folder: Path, kind: str) -> Samples:
    """Returns the folder's own samples, or requests about the text that ships with Seatrial."""
    if all((folder / name).exists() for name in FILES):
        return Samples(*([json.loads(x) for x in (folder / name).read_bytes().splitlines()] for name in FILES))
    return shipped_samples(kind)


def shipped_samples(kind: str) -> Samples:
    paragraphs = PROSE.read_text(encoding="utf-8").strip().split("\n\n")
    return Samples.split([kind_named(kind).request_about(text, index) for index, text in enumerate(paragraphs)])


def passages() -> list[str]:
    return [json.loads(line)["prompt"] for line in PASSAGES.read_bytes().splitlines()]


def shipped(name: str) -> dict[str, str]:
    """Returns the file of each split of a recipe's sample."""
    return {split: str(SAMPLES / f"{name}_{split}.jsonl") for split in ("train", "test")}
