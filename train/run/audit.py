"""Holds a run's records against its frozen settings."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NotRequired, TypedDict

from conf.errors import InputError
from conf.load import restore
from conf.schema import Settings, TrainSettings
from modeling.folder.source import PLAIN_PATH
from train.run import folder as files
from train.run.folder import RunFolder
from train.run.records import Hashes, Length, Receipt, WorkerStart


class Result(TypedDict):
    """Holds the parts of result.json that the audit reads."""

    hashes: dict[str, Hashes]
    length: NotRequired[Length | None]


@dataclass(frozen=True)
class Audit:
    problems: list[str]
    steps: int
    attempts: int
    redone_steps: list[int]  # made again after a crash, from the checkpoint before them


def audit(run: RunFolder, profile: Settings | None = None) -> Audit:
    """Checks the run's records.

    With a `profile`, the records are held against its recipe, schedule and rematerialisation.
    """
    if not (plan := run.read_plan()):
        raise InputError(f"{run.location} is not a run: it has no {files.PLAN}.")
    frozen = restore(plan["settings"])
    settings = frozen.train
    if profile:
        if profile.recipe != frozen.recipe:
            return Audit([f"The run's recipe is {frozen.recipe}, and the profile's {profile.recipe}."], 0, 0, [])
        settings = replace(settings, schedule=profile.train.schedule, rematerialize=profile.train.rematerialize)
    if (run / files.MODEL / PLAIN_PATH).exists():  # its proof chose that
        settings = replace(settings, schedule="plain")
    try:
        return examine(settings, run.read_log(files.WORKERS), run.read_log(files.RECEIPTS), run.read(files.RESULT))
    except InputError as error:
        return Audit([str(error)], settings.steps or 0, 0, [])


def examine(
    settings: TrainSettings, workers: list[WorkerStart], receipts: list[Receipt], result: Result | None
) -> Audit:
    if settings.patience and result and (length := result.get("length")):  # it may have stopped early
        settings = replace(settings, steps=min(length["steps"], settings.steps or 0))
    steps = settings.steps or 0
    if malformed := [
        *_malformed(workers, "attempt", "rank", "resumed_from"),
        *_malformed(receipts, "global_step", "attempt", "rank"),
    ]:
        return Audit(malformed, steps, 0, [])
    starts = dict(sorted({record["attempt"]: record["resumed_from"] for record in workers}.items()))
    known = {(record["attempt"], record["rank"]): record.get("worker") for record in workers}
    problems = [problem for receipt in receipts for problem in _check_receipt(receipt, settings, known)]
    problems += _check_sequence(settings, starts, receipts)
    problems += _check_learning(steps, receipts, result)
    made = Counter(step for _, step in {(receipt["attempt"], receipt["global_step"]) for receipt in receipts})
    return Audit(problems, steps, len(starts), sorted(step for step, times in made.items() if times > 1))


def _malformed(records: Sequence[object], *numbers: str) -> Iterator[str]:
    for line, record in enumerate(records, 1):
        fields = record if isinstance(record, dict) else {}
        if lacking := [key for key in numbers if not isinstance(fields.get(key), int)]:
            yield f"The record on line {line} (step {fields.get('global_step', 'unknown')}) has no {lacking[0]}."


def _check_receipt(receipt: Receipt, settings: TrainSettings, known: dict[tuple[int, int], str]) -> Iterator[str]:
    step, rank = receipt["global_step"], receipt["rank"]
    if not receipt.get("worker") or receipt["worker"] != known.get((receipt["attempt"], rank)):
        yield f"Step {step}: worker {receipt.get('worker')} is not the one that started as rank {rank}."
    each, spare = divmod(settings.batch_size, settings.workers)
    expected = {
        "samples": each + 1 if rank < spare else each,
        "scheduler_step": step,
        "schedule": settings.schedule,
        "rematerialize": settings.rematerialize,
    }
    for key, value in expected.items():
        if receipt.get(key) != value:
            yield f"Step {step}: rank {rank} records {key}={receipt.get(key)}, and the settings give {value}."
    norm = receipt.get("grad_norm")
    if not (isinstance(norm, int | float) and math.isfinite(norm) and norm >= 0):
        yield f"Step {step}: rank {rank} records the gradient norm {norm}."


def _check_sequence(settings: TrainSettings, starts: dict[int, int], receipts: list[Receipt]) -> Iterator[str]:
    """Checks the order of the steps.

    An attempt goes on from its checkpoint, with no gap, at least to where the next one resumed.
    """
    made: dict[int, dict[int, list[Receipt]]] = defaultdict(lambda: defaultdict(list))
    for receipt in receipts:
        made[receipt["attempt"]][receipt["global_step"]].append(receipt)
    steps = settings.steps or 0
    if not starts or next(iter(starts.values())) != 0:
        yield "Step 1 is missing: no worker started from the beginning."
    for (attempt, start), kept_until in zip(starts.items(), [*list(starts.values())[1:], steps], strict=False):
        for step in sorted(made[attempt]):
            if not start < step <= steps:
                yield f"Step {step} is outside attempt {attempt}, which went from step {start} towards {steps}."
        last = min(steps, max([kept_until, *made[attempt]]))
        for step in range(start + 1, last + 1):
            ranks = Counter(receipt["rank"] for receipt in made[attempt][step])
            cut_short = step == last > kept_until  # the crash may have come between two of its receipts
            for rank in range(settings.workers):
                if ranks[rank] > 1:
                    yield f"Step {step} is doubled: rank {rank} has {ranks[rank]} receipts for it."
                elif not ranks[rank] and not cut_short:
                    yield f"Step {step} is missing: rank {rank} has no receipt for it."
            if len({str(receipt.get("grad_norm")) for receipt in made[attempt][step]}) > 1:
                yield f"Step {step}: the workers disagree on the gradient norm."


def _check_learning(steps: int, receipts: list[Receipt], result: Result | None) -> Iterator[str]:
    if receipts and not any(receipt.get("grad_norm") for receipt in receipts):
        yield f"Nothing was learned: the gradient was zero from step 1 to step {steps}."
    if result is None:
        yield f"The run has no result after step {steps}: it is unfinished, and its command resumes it."
        return
    moved = {name for name, pair in result["hashes"].items() if pair["before"] != pair["after"]}
    if "frozen" in moved:
        yield f"A frozen parameter changed between step 1 and step {steps}."
    if not moved - {"frozen"}:
        yield f"Nothing was learned: after step {steps} the trainable parameters are as they began."
