"""Everything that is settled before a worker starts: the data, the base and the frozen settings."""

import hashlib
import json
import logging
import math
import shutil
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from conf.errors import InputError
from conf.home import home
from conf.load import flatten, restore, walk
from conf.migrations import EARLIER_DEFAULTS, UNHASHED, original_key
from conf.progress import heartbeat
from conf.schema import Settings, StoredSettings
from modeling.folder.lineage import Lineage
from modeling.folder.manifest import sha256
from modeling.folder.source import ADAPTER_WEIGHTS, Source, open_source
from modeling.kinds.lookup import kind_named
from registry import runs
from train.data.files import public
from train.data.order import hold_out, hold_out_at_random
from train.data.staging import Row, Rows, RowT, Staged, stage
from train.recipes.base import DataSpec, recipe_named
from train.run import folder as files
from train.run.folder import RunFolder
from train.run.records import StoredPlan

log = logging.getLogger("seatrial")

SPLITS = "train", "validation", "test"
STEP_TOKENS, STEP_ROWS = 640, (8, 64)  # so that a step takes about as long on any data
USUAL: StoredSettings = {"train.lr": 1.5e-3, "train.epochs": 2.0}  # unless the recipe says otherwise
LEAST_STEPS = 200  # a GPU gets larger batches only while the run keeps so many


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with the steps, the batch size, the schedule and the base's revision filled in
    data: dict[str, Staged]
    groups: tuple[str, ...]  # the parameter groups that are trained
    resizable: bool = False  # the user set neither the batch size nor the steps
    format_version: int = files.FORMAT_VERSION  # a run keeps the one that it began with, and with it its split
    changed: StoredSettings = field(default_factory=dict)
    defaults: StoredSettings = field(default_factory=dict)  # its recipe's, until they are filled in

    @property
    def steps(self) -> int:
        assert self.settings.train.steps
        return self.settings.train.steps

    def to_json(self) -> StoredPlan:
        return {
            "format_version": self.format_version,
            "settings": flatten(self.settings),
            "data": {split: asdict(staged) for split, staged in self.data.items()},
            "groups": list(self.groups),
            "resizable": self.resizable,
            "changed": self.changed,
        }

    @classmethod
    def from_json(cls, stored: StoredPlan) -> "Plan":
        data = {split: Staged(**staged) for split, staged in stored["data"].items()}
        groups, resizable = tuple(stored["groups"]), stored.get("resizable", False)
        changed = stored.get("changed", runs.changes(stored["settings"]))
        return cls(restore(stored["settings"]), data, groups, resizable, stored["format_version"], changed)

    def resized(self, batch_size: int, steps: int) -> "Plan":
        return replace(self, settings=self.settings.with_values({"train.batch_size": batch_size, "train.steps": steps}))

    def for_device(self, rows: Rows[Row], step_tokens: int) -> "Plan":
        """Returns the plan with batches of up to `step_tokens`, where its size was left open."""
        train = self.settings.train
        seen = (train.epochs or 1) * len(rows)
        batch_size = int(min(step_tokens / rows.column("tokens").mean(), seen / LEAST_STEPS, len(rows)))
        if not self.resizable or batch_size <= train.batch_size:
            return self
        return self.resized(batch_size, math.ceil(seen / batch_size))

    def fixed_values(self) -> StoredSettings:
        """Returns what a resumed run must share with its first start. Of a file, that is its rows and not its path."""
        values = {key: value for key, rules, value in walk(self.settings) if rules.fixed_for_run}
        return values | {f"data.{s}": f"rows {self.data[s].hash[:12]}" if s in self.data else None for s in SPLITS}

    def fingerprint(self) -> str:
        """Returns the hash that names the run's folder, so that the same command finds it again."""
        fixed = self.fixed_values().items()
        values = {original_key(key): value for key, value in fixed if (key, value) not in UNHASHED.items()}
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:10]

    def lineage(self, run: str) -> Lineage:
        settings = runs.training_settings(flatten(self.settings))
        places = {f"data.{split}": public(str(settings[f"data.{split}"])) for split in self.data}
        return Lineage(
            base=self.settings.model.base,
            base_revision=str(self.settings.model.revision),
            run=run,
            settings=settings | places,
            changed=self.changed,
            data={split: {"rows": staged.rows, "files": staged.files} for split, staged in self.data.items()},
        )

    def splits(self, folder: Path) -> dict[str, Rows[Row]]:
        """Returns the training, validation and (if any) test rows of the files staged in `folder`."""
        rows = {split: Rows[Row](folder / f"{split}.arrow") for split in self.data}
        if "validation" not in rows:
            share = self.settings.data.holdout
            if self.format_version == 1:
                parts = hold_out_at_random(len(rows["train"]), share, self.settings.train.seed)
            else:
                parts = hold_out(rows["train"].column("key"), share)
            rows["train"], rows["validation"] = map(rows["train"].select, parts)
        return rows


def make_plan(settings: Settings, folder: Path) -> Plan:
    """Reads and checks all data, and stages it in `folder`."""
    return _with_length(_unsized_plan(settings, folder), folder)


@heartbeat("Reading the data")
def _unsized_plan(settings: Settings, folder: Path) -> Plan:
    recipe, base = recipe_named(settings.recipe), open_source(settings.model.base, settings.model.revision)
    changed, settings = runs.changes(flatten(settings)), recipe.locate_files(settings)
    spec = recipe.data_spec(settings, base)
    if settings.data.train is None:
        settings = _with_sample(settings, spec)
    settings = _with_pinned_base(settings, base).with_values({"train.schedule": spec.schedule})
    data, train = settings.data, settings.train
    names = {split: name for split in SPLITS if (name := getattr(data, split))}
    subject = kind_named(recipe.kind).subject
    staged = {
        split: stage(name, spec.read, spec.measure, folder / f"{split}.arrow", subject, data.encoding)
        for split, name in names.items()
    }
    plan = Plan(
        settings,
        staged,
        spec.groups,
        resizable=not (train.batch_size or train.steps),
        changed=changed,
        defaults=spec.defaults,
    )
    rows = plan.splits(folder)
    if not len(rows["train"]):
        raise InputError(f"{data.train} has one row, and validation needs it: add more rows.")

    for split, found in staged.items():
        if found.too_long:
            lines = ", ".join(map(str, found.too_long_lines))
            log.warning(f"{names[split]}: left out {found.too_long} rows that are too long (first at lines {lines}).")
    if "test" in rows and (both := np.isin(rows["test"].column("key"), rows["train"].column("key")).sum()):
        log.warning(f"{both} rows of {data.test} are also training rows, so the test figures flatter the model.")
    return plan


def _with_sample(settings: Settings, spec: DataSpec[RowT]) -> Settings:
    sample = spec.sample()
    return settings.with_values(
        {
            "data.train": sample["train"],
            "data.test": settings.data.test or sample.get("test"),
            "train.epochs": settings.train.epochs or spec.defaults.get("train.epochs", 1),
            "train.batch_size": settings.train.batch_size or spec.sample_batch_size,
        }
    )


def _with_pinned_base(settings: Settings, base: Source) -> Settings:
    name, revision = base.base, base.base_revision
    if base.adapter:  # its folder names its own base, and its hash stands in for a revision
        name, revision = str(base.adapter), f"sha256:{sha256(base.adapter / ADAPTER_WEIGHTS)}"
    return settings.with_values({"model.base": name, "model.revision": revision})


def _with_length(plan: Plan, folder: Path) -> Plan:
    """Fills in the rate, the batch size, the epochs and the steps that the user has left open."""
    given, defaults = flatten(plan.settings), USUAL | (plan.defaults if plan.format_version >= 3 else {})
    settings = plan.settings.with_values({key: value for key, value in defaults.items() if given[key] is None})
    if plan.format_version < 3:
        earlier = EARLIER_DEFAULTS.get(settings.recipe, {})
        settings = settings.with_values({key: value for key, value in earlier.items() if key not in plan.changed})
    rows = plan.splits(folder)["train"]
    fitting = int(np.clip(round(STEP_TOKENS / rows.column("tokens").mean()), *STEP_ROWS))
    batch_size = min(settings.train.batch_size or fitting, len(rows))
    steps = settings.train.steps or math.ceil((settings.train.epochs or 0) * len(rows) / batch_size)
    return replace(plan, settings=settings, defaults={}).resized(batch_size, steps)


def prepare_run(settings: Settings) -> RunFolder:
    """Makes the run's folder, or checks that the one already there is of this very run."""
    with tempfile.TemporaryDirectory() as scratch:
        unsized = _unsized_plan(settings, Path(scratch))
        # The split decides the steps, and so the folder's name. A run of an earlier format is found by its own.
        for version in range(1, files.FORMAT_VERSION + 1):
            plan = _with_length(replace(unsized, format_version=version), Path(scratch))
            name = f"{settings.name or settings.recipe}-{plan.fingerprint()}"
            run = RunFolder(settings.out or str(home() / "runs" / name))
            if (stored := run.read_plan()) and stored["format_version"] == version:
                break
        open_run(run, plan, Path(scratch))
    if run.is_local:
        runs.note(home(), Path(run.location))
    return run


def open_run(run: RunFolder, plan: Plan, staged: Path) -> None:
    if stored := run.read_plan():
        first = Plan.from_json(stored)
        if first.resizable and plan.resizable:  # its first start sized it for its device
            plan = plan.resized(first.settings.train.batch_size, first.steps)
        before, now = first.fixed_values(), plan.fixed_values()
        if changed := [f"{key} was {before[key]} and is now {now[key]}" for key in now if before[key] != now[key]]:
            raise InputError(f"{run.location} holds another run ({'; '.join(changed)}): undo that, or set a new out.")
    elif (run / "").is_file() or any((run / name).exists() for name in files.CONTENTS):
        raise InputError(f"{run.location} holds files that a run would overwrite: set another out.")
    run.write(files.PLAN, plan.to_json())
    for split in plan.data:
        if not (run / files.DATA / f"{split}.arrow").exists():
            with run.new_file(f"{files.DATA}/{split}.arrow") as path:
                shutil.copyfile(staged / f"{split}.arrow", path)
