"""Fits a run to the cluster's GPUs: its batch size, and each process's share."""

import math

from modeling.backends.placement import Footprint, Placer
from modeling.folder.source import open_source
from modeling.kinds.lookup import kind_named
from train.data.staging import Row, Rows
from train.recipes.base import recipe_named
from train.run import folder as files
from train.run.folder import RunFolder
from train.run.plan import Plan


def sized_for(plan: Plan, rows: Rows[Row], placer: Placer) -> Plan:
    if not (device_bytes := placer.device_bytes()):
        return plan
    tokens = _footprint(plan).step_tokens(plan.settings, device_bytes)
    return plan.for_device(rows, tokens * plan.settings.train.workers)


def reserve_workers(run: RunFolder, placer: Placer) -> tuple[Plan, float]:
    """Returns the plan as the workers will read it, and each worker's share of a GPU."""
    plan = Plan.from_json(run.read(files.PLAN))
    if not placer.device_bytes():
        return plan, 0
    with run.local(files.DATA) as data:
        rows = plan.splits(data)["train"]
        if not run.read_log(files.WORKERS):  # once a worker has started, the size is part of the run
            run.write(files.PLAN, (plan := sized_for(plan, rows, placer)).to_json())
        train, tokens = plan.settings.train, rows.column("tokens")
        pass_rows = train.micro_batch_size or math.ceil(train.batch_size / train.workers)
        pass_tokens = int(tokens.max() + (pass_rows - 1) * tokens.mean())
    return plan, placer.reserve(_footprint(plan).training(plan.settings, pass_tokens))


def reserve_inference(plan: Plan, what: str, placer: Placer) -> float:
    """Returns the share of a GPU for a process that holds the run's model once."""
    return placer.reserve(_footprint(plan).inference(what)) if placer.device_bytes() else 0


def _footprint(plan: Plan) -> Footprint:
    model = plan.settings.model
    return kind_named(recipe_named(plan.settings.recipe).kind).footprint(open_source(model.base, model.revision))
