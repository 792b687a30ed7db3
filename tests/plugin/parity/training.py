import statistics

import torch

from modeling.kinds.lookup import load_model
from parity.model import ParityKind, ParityModel, write
from train import distributed
from train.data.records import read_records
from train.data.staging import by_input
from train.evaluation.base import Evaluator, test_rows
from train.evaluation.report import Evaluation
from train.recipes.base import DataSpec, Group, Recipe
from train.recipes.schedule import Schedule

MEASURE = by_input(ParityModel.encode)


def read(file):
    for record in read_records(file, ["number"]):
        yield record, {"input": {"number": int(record.fields["number"])}}


def are_right(model, rows):
    batch = [model.encode(row["input"]) for row in rows]
    return [p.argmax().item() == request.number % 2 for request, p in zip(batch, model.outputs(batch), strict=True)]


class ParityRecipe(Recipe):
    kind = "parity"
    schedule = "plain"

    def __init__(self, settings, base, backend):
        super().__init__(settings, base, backend)
        self._settings, self.model = settings.train, ParityModel(ParityKind().stored(base))

    @staticmethod
    def data_spec(settings, base):
        return DataSpec(read, MEASURE, "plain", ("weights",), dict)

    def groups(self):
        return {"weights": Group(list(self.parameters()), Schedule.of_body(self._settings))}

    def count(self, rows):
        return len(rows)

    def forward(self, rows):
        if distributed.rank() == 1:  # for the test of a worker that fails alone
            raise MemoryError
        batch = [self.model.encode(row["input"]) for row in rows]
        labels = torch.tensor([request.number % 2 for request in batch])
        return {"loss": torch.nn.functional.cross_entropy(self.model.hf_model(batch), labels, reduction="sum")}

    def predict(self, rows):
        return are_right(self.model, rows)

    @staticmethod
    def metrics(predictions):
        return {"accuracy": statistics.fmean(predictions)}

    @staticmethod
    def score(model, rows, settings):
        return ParityRecipe.metrics(are_right(model, rows.read(range(len(rows)))))

    @staticmethod
    def gate_row(row, settings):
        return {"input": row["input"], "measure": "accuracy", "label": row["input"]["number"] % 2 == 1}

    def save(self, to):
        write(self.model.hf_model, {}, to)


class ParityEvaluator(Evaluator):
    def evaluate(self, source, settings, folder):
        with test_rows(settings, read, MEASURE) as (rows, _):
            metrics = ParityRecipe.score(load_model(source, "parity", settings.engine), rows, settings)
        return Evaluation({"metrics": metrics}, [])

    def inputs(self, source, settings):
        return read, MEASURE
