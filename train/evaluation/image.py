"""Measures an image model against its own teacher."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from conf.schema import Settings
from modeling.backends.select import default_backend
from modeling.folder.source import Source
from modeling.kinds.image.folder import read_sampling
from modeling.kinds.image.kind import ImageKind
from modeling.kinds.image.model import Encoder
from modeling.kinds.image.report import compare_methods
from modeling.kinds.samples import read_samples
from train.data.images import read_prompts
from train.data.staging import Measure, Reader, Row, by_input
from train.evaluation import plots
from train.evaluation.base import Evaluator
from train.evaluation.report import Evaluation, Table, metrics_table


class ImageEvaluator(Evaluator):
    def evaluate(self, source: Source, settings: Settings, folder: Path) -> Evaluation:
        model = ImageKind().load(source, settings.engine, default_backend())
        prompts = sorted({str(body["prompt"]) for body in read_samples(source.folder, "image").validation})
        report, pictures = compare_methods(model, prompts)
        files = {
            "plot": str(plots.time_against_error(report.methods, folder / "methods.png")),
            "grid": str(plots.grid(pictures, folder / "samples.png")),
        }
        rows = [
            [row.method, row.steps, " ".join(map(str, row.full_steps)) or "all", row.ms, f"{row.mse:.6f}"]
            for row in report.methods
        ]
        display = [Table(["", "steps", "full steps", "ms a picture", "squared error"], rows)]
        if report.metrics:
            display.append(metrics_table({"predictor": report.metrics}))
        return Evaluation(asdict(report) | files, display)

    def inputs(self, source: Source, settings: Settings) -> tuple[Reader[Row], Measure[Row]]:
        return partial(read_prompts, seeds=1), by_input(Encoder(source, read_sampling(source).size))
