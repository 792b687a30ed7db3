"""The one training loop. It runs on every worker and knows no recipe by name."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from conf.body import Body
from conf.errors import CheckError
from modeling.backends.base import Backend
from modeling.export.reload import record_examples
from modeling.folder import lineage
from modeling.folder.manifest import Manifest
from modeling.folder.source import Source, open_source
from modeling.kinds.lookup import kind_named
from modeling.kinds.proof import Proof, proved, record
from modeling.kinds.samples import MAX_CALIBRATION, MAX_VALIDATION, Samples
from train import distributed
from train.data.order import batch_at
from train.data.staging import Row, Rows
from train.distributed import PausedError
from train.evaluation import plots
from train.loop import checkpoint, parallel
from train.loop.selection import Selection
from train.recipes import gate
from train.recipes.base import Recipe, recipe_named
from train.recipes.schedule import Schedule
from train.recipes.tuning import activations
from train.run import folder as files
from train.run.folder import RunFolder
from train.run.plan import Plan
from train.run.records import FinalMetrics, Hashes, Length, MetricsRow, Receipt, RunResult, Worker, WorkerStart


@dataclass(frozen=True)
class StepReport:
    """Holds what one worker saw of one update."""

    terms: dict[str, float]  # its part of the loss, and of each term that the recipe logs
    notes: dict[str, float]
    samples: int
    grad_norm: float
    grad_abs_sum: dict[str, float]  # by parameter group
    tokens: int
    seconds: float
    memory: dict[str, int]


class Loop:
    def __init__(self, run: RunFolder, plan: Plan, data: Path, backend: Backend) -> None:
        self.run, self.plan, self.backend = run, plan, backend
        self.settings = plan.settings.train
        self.rows = plan.splits(data)
        self.base = open_source(plan.settings.model.base, plan.settings.model.revision)
        self.base = replace(self.base, as_decoder=plan.format_version < 3)

        self.recipe, self.proof = self._proved_recipe()
        self.recipe.study(self.rows, plan.format_version)
        _seed(self.settings.seed + 1 + distributed.rank())  # and different dropout
        named = self.recipe.named_parameters()
        self._saved = {name for name, parameter in named if parameter.requires_grad or plan.settings.model.full}
        for name, group in self.recipe.groups().items():
            for parameter in group.parameters:
                parameter.requires_grad_(name in plan.groups)
        self.parallel = parallel.Parallel(self.recipe, self.settings, backend)
        self.groups = {name: group for name, group in self.recipe.groups().items() if name in plan.groups}

        optimizer = torch.optim.AdamW(
            [{"params": group.parameters} for group in self.groups.values()],
            lr=1.0,  # each schedule gives the rate itself
            weight_decay=self.settings.weight_decay,
            fused=True,
        )
        schedules = [_as_function(group.schedule) for group in self.groups.values()]
        trainable = checkpoint.trainable_parameters(self.recipe)
        self.selection = Selection(trainable, self.settings, len(self.rows["train"]), self.recipe.starts_well)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedules)
        self.state = checkpoint.State(trainable, optimizer, scheduler, self.selection, self.recipe.fitted_tensors())

    def _proved_recipe(self) -> tuple[Recipe, Proof | None]:
        """Builds the recipe, whose untrained model must compute what the base does in its own library."""
        settings, recipe = self.plan.settings, recipe_named(self.plan.settings.recipe)

        def build(base: Source) -> Recipe:
            _seed(self.settings.seed)  # the same initial weights on every worker
            return recipe(settings, base, self.backend)

        # Before it is sharded such a model lies on the CPU, where a GPU's backend cannot run it.
        is_elsewhere = self.settings.strategy == "fsdp" and self.backend.device.type != "cpu"
        if is_elsewhere or not (distance := kind_named(recipe.kind).distance(self.base, settings)):
            return build(self.base), None
        return proved(self.base, build, lambda built: distance(built.model, False))

    def train(self, worker: Worker, pause_at: int | None = None) -> None:
        """Trains from the latest checkpoint. `worker` identifies this process in the records."""
        state, initial = self.state, self._hashes()
        checkpoint.restore(self.run, state, self.backend)
        attempt = self._register_workers(worker)
        try:
            if not state.before:
                self.recipe.start()
                state.before = self.recipe.metrics(predictions := self._validate())
                if self.recipe.starts_well and self.selection.judges:
                    self.selection.judge(0, predictions, self._cost)
            self._judge()  # a pause may have come between a step and its judgement
            while state.step < (last := pause_at or self.plan.steps) and not self.selection.is_out_of_patience:
                self.recipe.train()
                self._record(self.step(), attempt, worker, is_pause=state.step == pause_at)
                is_last = state.step == last or self.selection.is_out_of_patience
                if is_last or state.step % self.settings.checkpoint_every == 0:
                    self._save()
            if not pause_at:
                self._finish(initial)
        except PausedError as error:
            self._save()
            distributed.gather(None)  # a worker that fails ends the others, so none does before the checkpoint is whole
            raise CheckError(f"{error} Once that is mended, the same command resumes at step {state.step}.") from None

    def _save(self) -> None:
        checkpoint.save(self.run, self.state, self.backend, self.recipe.shards.is_sharded)

    def _judge(self, predictions: list[object] | None = None) -> None:
        if self.selection.is_due(self.state.step):
            self.selection.judge(self.state.step, predictions or self._validate(), self._cost)

    def _cost(self, predictions: list[object]) -> float:
        return self.recipe.objective.cost(self.recipe.metrics(predictions))

    def step(self) -> StepReport:
        """Makes one update, and returns what this worker saw of it."""
        state, rows = self.state, self.rows["train"]
        started, tokens = time.perf_counter(), self.recipe.tokens
        batch = rows.read(batch_at(state.position, self.settings.batch_size, len(rows), self.settings.seed))
        batch = self.recipe.complete([{**row, "position": place} for place, row in enumerate(batch, state.position)])
        state.optimizer.zero_grad()
        terms, samples = self.parallel.backward(batch)
        sums = {name: _absolute_sum(group.parameters) for name, group in self.groups.items()}
        norm = distributed.whole(torch.nn.utils.clip_grad_norm_(state.parameters.values(), self.settings.max_grad_norm))
        if not math.isfinite(norm):
            raise CheckError(f"The gradient of step {state.step + 1} is not finite: lower the learning rate.")
        state.optimizer.step()
        state.scheduler.step()
        state.step, state.position = state.step + 1, state.position + len(batch)
        self.selection.add_to_average(state.step)
        return StepReport(
            terms=terms,
            notes=self.recipe.notes(batch),
            samples=samples,
            grad_norm=norm.item(),
            grad_abs_sum=sums,
            tokens=self.recipe.tokens - tokens,
            seconds=time.perf_counter() - started,
            memory=self.backend.peak_memory(),
        )

    def _register_workers(self, worker: Worker) -> int:
        """Writes the start-up records. Returns the number of this attempt."""
        earlier = self.run.read_log(files.WORKERS)
        attempt = distributed.gather(1 + max((record["attempt"] for record in earlier), default=0))[0]
        mine = WorkerStart(
            attempt=attempt,
            rank=distributed.rank(),
            resumed_from=self.state.step,
            **worker,
            device=self.backend.describe(),
        )
        records = distributed.gather(mine)
        if distributed.rank() == 0:
            # Receipts of the steps since the checkpoint stay, as evidence. Their curve is drawn again.
            kept = [row for row in self.run.read_log(files.METRICS) if row["global_step"] <= self.state.step]
            self.run.rewrite_log(files.METRICS, kept)
            self.run.rewrite_log(files.RECEIPTS, self.run.read_log(files.RECEIPTS))
            self.run.rewrite_log(files.WORKERS, earlier + records)
        return attempt

    def _record(self, mine: StepReport, attempt: int, worker: Worker, is_pause: bool) -> None:
        receipt = Receipt(
            global_step=self.state.step,
            attempt=attempt,
            rank=distributed.rank(),
            worker=worker["worker"],
            samples=mine.samples,
            scheduler_step=self.state.scheduler.last_epoch,
            grad_norm=mine.grad_norm,
            schedule=self.recipe.schedule,
            rematerialize=self.parallel.rematerialized,
        )
        gathered = distributed.gather((receipt, mine))
        if distributed.rank() == 0:
            self.run.append(files.RECEIPTS, [receipt for receipt, _ in gathered])
        row, every = self._metrics_row(mine, [report for _, report in gathered]), self.settings.eval_every
        try:
            if is_pause or (every and self.state.step % every == 0) or self.selection.is_due(self.state.step):
                self._judge(predictions := self._validate())
                row |= {f"validation_{name}": value for name, value in self.recipe.metrics(predictions).items()}
        finally:
            if distributed.rank() == 0:
                self.run.append(files.METRICS, [row])

    def _metrics_row(self, mine: StepReport, reports: list[StepReport]) -> MetricsRow:
        row: MetricsRow = {
            "global_step": self.state.step,
            "epoch": (self.state.position - 1) // len(self.rows["train"]),
            **{name: sum(report.terms[name] for report in reports) for name in mine.terms},
            **mine.notes,
            "grad_norm": mine.grad_norm,
            "tokens": sum(report.tokens for report in reports),
            "seconds": max(report.seconds for report in reports),
            **{key: max(report.memory[key] for report in reports) for key in mine.memory},
        }
        row |= {  # the same, as the logs of other trainers name them
            "grad_norm_max": row["grad_norm"],
            "avg_micro_time_s": row["seconds"] / self.parallel.passes,
            "peak_memory_gib": row[next(iter(mine.memory))] / 2**30,
        }
        for name, rate in zip(self.groups, self.state.scheduler.get_last_lr(), strict=True):
            row |= {f"lr_{name}": float(rate), f"grad_abs_sum_{name}": mine.grad_abs_sum[name]}
        return row

    def _hashes(self) -> dict[str, str]:
        frozen = [p for p in self.recipe.parameters() if not p.requires_grad] + list(self.recipe.buffers())
        tensors = {"frozen": frozen} | {name: group.parameters for name, group in self.groups.items()}
        return {name: distributed.digest(group) for name, group in tensors.items()}

    def _validate(self) -> list[object]:
        with self.selection.averaged():
            return self._predict("validation")

    def _predict(self, split: str) -> list[object]:
        self.recipe.eval()
        return self.parallel.predict(self.rows[split])

    def _finish(self, initial: dict[str, str]) -> None:
        hashes = {name: Hashes(before=initial[name], after=after) for name, after in self._hashes().items()}
        length = Length(steps=self.state.step, kept_step=self.selection.choose(self.state.step))
        predictions = self._predict("validation")
        with self.recipe.shards.gathered():
            fitted, calibrated = self.recipe.calibrate(predictions)
        validation = self.recipe.metrics(calibrated)
        split, last = ("test", self._predict("test")) if "test" in self.rows else ("validation", calibrated)
        findings = self.recipe.findings(last)
        final = self.recipe.metrics(last) | findings.figures
        assert self.state.before is not None
        metrics = FinalMetrics(final | fitted, split, self.state.before, validation, self.recipe.metrics(predictions))
        samples = Samples(
            _inputs(self.rows["train"], MAX_CALIBRATION), _inputs(self.rows["validation"], MAX_VALIDATION)
        )
        with self.recipe.shards.gathered():
            examples = record_examples(self.recipe.model, samples.validation)
        drift = None if self.recipe.shards.is_sharded else self.recipe.head_drift(self.rows["validation"].read([0]))
        self.recipe.shards.unshard(self._saved)
        if distributed.rank():
            return
        with self.run.new_folder(files.MODEL) as folder:
            self.recipe.save(folder)
            samples.write(folder)
            lineage.write(self.plan.lineage(self.run.location), folder)
            record(self.proof, folder)
            if self.plan.format_version > 1:  # the staged rows of format 1 have other keys
                held_out = gate.labelled(self.rows["validation"], self.recipe.gate_row, self.plan.settings)
                gate.write(folder, held_out, self.rows["train"], self.base)
            base = self.base.base, self.base.base_revision
            Manifest(self.recipe.kind, *base, self.plan.data["train"].hash, examples).write(folder)
        computed_in = activations(self.plan.settings, self.backend)
        for name, points in findings.curves.items():
            with self.run.new_file(f"{name}.png") as path:
                plots.curve(points, path)
        tolerance = self.backend.repeat_tolerance
        result = RunResult(metrics, hashes, drift, computed_in, tolerance, None, findings.curves, findings.warnings)
        self.run.write(files.RESULT, replace(result, length=length).to_json())


def _as_function(schedule: Schedule) -> Callable[[int], float]:
    """Wraps the schedule.

    LambdaLR would put the fields of any other callable into its state, and so into each checkpoint.
    """
    return lambda step: schedule(step)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _absolute_sum(parameters: list[torch.nn.Parameter]) -> float:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return distributed.whole(torch.nn.utils.get_total_norm(gradients, 1)).item()


def _inputs(rows: Rows[Row], most: int) -> list[Body]:
    """Returns a random sample, since files are often sorted by label."""
    chosen = np.random.default_rng(0).choice(len(rows), min(most, len(rows)), replace=False)
    return [row["input"] for row in rows.read(chosen)]
