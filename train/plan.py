"""Everything that is settled before a worker starts: the data, the base and the frozen settings."""

import copy
import hashlib
import json
import logging
import math
import shutil
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from conf.errors import InputError
from conf.home import home
from conf.load import flatten, restore
from conf.schema import Settings
from modeling.manifest import sha256
from modeling.source import ADAPTER_WEIGHTS, open_source
from train import run_folder as files
from train.data.order import hold_out
from train.data.staging import Rows, Staged, stage
from train.recipes import RECIPES
from train.run_folder import RunFolder

log = logging.getLogger("seatrial")

SPLITS = "train", "validation", "test"
STEP_TOKENS, STEP_ROWS = 640, (8, 64)  # so that a step takes about as long on any data
LEAST_STEPS = 200  # a GPU gets larger batches only while the run keeps so many
# These cannot change the weights.
_FREE = "train.checkpoint_every", "train.eval_every", "train.max_failures", "train.gpus", "rl.reward_timeout_s"
_FROZEN = "recipe", "model.", "data.", "train.", "image.", "fusion.", "dpo.", "rl.", "chat.template"


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with the steps, the batch size, the schedule and the base's revision filled in
    data: dict[str, Staged]
    groups: tuple[str, ...]  # the parameter groups that are trained
    resizable: bool = False  # the user set neither the batch size nor the steps

    @property
    def steps(self) -> int:
        assert self.settings.train.steps
        return self.settings.train.steps

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": files.FORMAT_VERSION,
            "settings": flatten(self.settings),
            "data": {split: asdict(staged) for split, staged in self.data.items()},
            "groups": self.groups,
            "resizable": self.resizable,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        data = {split: Staged(**staged) for split, staged in stored["data"].items()}
        return cls(restore(stored["settings"]), data, tuple(stored["groups"]), stored.get("resizable", False))

    def resized(self, batch_size: int, steps: int) -> "Plan":
        train = replace(self.settings.train, batch_size=batch_size, steps=steps)
        return replace(self, settings=replace(self.settings, train=train))

    def for_device(self, rows: Rows, step_tokens: int) -> "Plan":
        """Returns the plan with batches of up to `step_tokens`, where its size was left open."""
        train = self.settings.train
        seen = (train.epochs or 1) * len(rows)
        batch_size = int(min(step_tokens / rows.column("tokens").mean(), seen / LEAST_STEPS, len(rows)))
        if not self.resizable or batch_size <= train.batch_size:
            return self
        return self.resized(batch_size, math.ceil(seen / batch_size))

    def frozen(self) -> dict[str, Any]:
        """What a resumed run must share with its first start. Of a file, that is its rows and not its path."""
        values = {k: value for k, value in flatten(self.settings).items() if k.startswith(_FROZEN) and k not in _FREE}
        return values | {f"data.{s}": f"rows {self.data[s].hash[:12]}" if s in self.data else None for s in SPLITS}

    def splits(self, folder: Path) -> dict[str, Rows]:
        """The training, validation and (if any) test rows of the files staged in `folder`."""
        rows = {split: Rows(folder / f"{split}.arrow") for split in self.data}
        if "validation" not in rows:
            parts = hold_out(len(rows["train"]), self.settings.data.holdout, self.settings.train.seed)
            rows["train"], rows["validation"] = map(rows["train"].select, parts)
        return rows


def make_plan(settings: Settings, folder: Path) -> Plan:
    """Reads and checks all data, and stages it in `folder`."""
    settings = copy.deepcopy(settings)
    data, train = settings.data, settings.train
    base = open_source(settings.model.base, settings.model.revision)
    intake = RECIPES[settings.recipe].intake(settings, base)
    if data.train is None:
        sample = intake.sample()
        data.train, data.test, train.epochs = sample["train"], data.test or sample.get("test"), train.epochs or 1
        train.batch_size = train.batch_size or intake.sample_batch_size
    # An adapter's folder names its own base. Its hash stands in for a revision.
    start = base.adapter and (str(base.adapter), f"sha256:{sha256(base.adapter / ADAPTER_WEIGHTS)}")
    settings.model.base, settings.model.revision = start or (base.base, base.base_revision)
    train.schedule = intake.schedule
    names = {split: name for split in SPLITS if (name := getattr(data, split))}
    staged = {s: stage(name, intake.read, intake.measure, folder / f"{s}.arrow") for s, name in names.items()}
    plan = Plan(settings, staged, intake.groups, resizable=not (train.batch_size or train.steps))
    rows = plan.splits(folder)
    if not len(rows["train"]):
        raise InputError(f"{data.train} has one row, and validation needs it: add more rows.")
    fitting = int(np.clip(round(STEP_TOKENS / rows["train"].column("tokens").mean()), *STEP_ROWS))
    train.batch_size, train.epochs = min(train.batch_size or fitting, len(rows["train"])), train.epochs or 2
    train.steps = train.steps or math.ceil(train.epochs * len(rows["train"]) / train.batch_size)

    for split, found in staged.items():
        if found.too_long:
            lines = ", ".join(map(str, found.too_long_lines))
            log.warning(f"{names[split]}: left out {found.too_long} rows that are too long (first at lines {lines}).")
    if "test" in rows and (both := np.isin(rows["test"].column("key"), rows["train"].column("key")).sum()):
        log.warning(f"{both} rows of {data.test} are also training rows, so the test figures flatter the model.")
    return plan


def prepare_run(settings: Settings) -> RunFolder:
    """Makes the run's folder, or checks that the one already there is of this very run."""
    with tempfile.TemporaryDirectory() as scratch:
        plan = make_plan(settings, Path(scratch))
        fingerprint = hashlib.sha256(json.dumps(plan.frozen()).encode()).hexdigest()[:10]
        run = RunFolder(settings.out or str(home() / "runs" / f"{settings.name or settings.recipe}-{fingerprint}"))
        open_run(run, plan, Path(scratch))
    return run


def open_run(run: RunFolder, plan: Plan, staged: Path) -> None:
    if stored := run.read_plan():
        first = Plan.from_json(stored)
        if first.resizable and plan.resizable:  # its first start sized it for its device
            plan = plan.resized(first.settings.train.batch_size, first.steps)
        before, now = first.frozen(), plan.frozen()
        if changed := [f"{key} was {before[key]} and is now {now[key]}" for key in now if before[key] != now[key]]:
            raise InputError(f"{run.location} holds another run ({'; '.join(changed)}): undo that, or set a new out.")
    elif (run / "").is_file() or any((run / name).exists() for name in files.CONTENTS):
        raise InputError(f"{run.location} holds files that a run would overwrite: set another out.")
    run.write(files.PLAN, plan.to_json())
    for split in plan.data:
        if not (run / files.DATA / f"{split}.arrow").exists():
            with run.new_file(f"{files.DATA}/{split}.arrow") as path:
                shutil.copyfile(staged / f"{split}.arrow", path)
