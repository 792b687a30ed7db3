"""LoRA and a head for decisions: smoothed cross-entropy plus a Brier term, then a temperature."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.folder.gate_rows import Labelled
from modeling.folder.source import Source
from modeling.kinds.decision.model import DecisionModel, Encoder
from modeling.kinds.lookup import uncached
from modeling.kinds.samples import shipped
from train.data.decisions import DecisionReader, DecisionRow
from train.data.staging import Rows, by_input
from train.recipes import tuning
from train.recipes.base import DataSpec, Group, Recipe, Span
from train.recipes.decision import quality
from train.recipes.schedule import Schedule


def decision_loss(logits: Tensor, targets: Tensor, smoothing: float, brier_weight: float) -> Tensor:
    """Returns the loss summed over questions. Both tensors are [questions, options]; padding has the logit -inf."""
    allowed = logits != -torch.inf
    log_p = logits.log_softmax(-1)
    smoothed = (1 - smoothing) * targets + smoothing * allowed / allowed.sum(-1, keepdim=True)
    cross_entropy = -(smoothed * log_p.masked_fill(~allowed, 0)).sum()
    return cross_entropy + brier_weight * (log_p.exp() - targets).square().sum()


def _labels(row: DecisionRow) -> dict[str, str]:
    return {name: options[target.argmax()] for name, options, target in quality.targets(row)}


def _shown(row: DecisionRow) -> list[list[Span]]:
    spans = [Span(str(row["input"]["state"]))]
    for name, label in _labels(row).items():
        spans += Span(f"\n{row['input']['questions'][name].get('instructions') or name}: "), Span(label, 1)
    return [spans]


class DecisionRecipe(Recipe[DecisionRow, quality.Prediction]):
    kind = "decision"
    metrics = staticmethod(quality.metrics)

    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend)
        self._settings = settings.train
        self._tuned = tuning.TrainableModel(settings, base, backend, settings.train.schedule == "prefix")
        self.model = DecisionModel(self._tuned.network, base, uncached(), settings.model.head)
        self.schedule = self.model.backbone.schedule

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[DecisionRow]:
        groups = ("head", "lora") if settings.model.head == "joint" else ("lora",)
        measure, schedule = by_input(Encoder(base, settings.model.head)), tuning.check_base(settings, base)
        return DataSpec(
            DecisionReader(settings.data),
            measure,
            schedule,
            groups,
            lambda: shipped("decision"),
            sample_batch_size=8,
            show=_shown,
            labels=lambda row: [f"{name}: {label}" for name, label in _labels(row).items()],
        )

    def groups(self) -> dict[str, Group]:
        head = Group(list(self.model.head.parameters()), Schedule.of_head(self._settings))
        adapter = [parameter for parameter in self.model.backbone.parameters() if parameter.requires_grad]
        groups = {"head": head, "lora": Group(adapter, Schedule.of_body(self._settings))}
        return {name: group for name, group in groups.items() if group.parameters}

    def train(self, mode: bool = True) -> Self:
        self._tuned.train(mode)
        return self

    def count(self, rows: Sequence[DecisionRow]) -> int:
        return sum(len(row["targets"]) for row in rows)

    def forward(self, rows: Sequence[DecisionRow]) -> dict[str, Tensor]:
        computed = self.model.backbone.tokens_computed
        logits = self.model([self.model.encode(row["input"]) for row in rows])
        targets = [torch.from_numpy(target) for row in rows for _, _, target in quality.targets(row)]
        padded = torch.nn.utils.rnn.pad_sequence(targets, batch_first=True).to(logits)
        self.tokens += self.model.backbone.tokens_computed - computed
        return {"loss": decision_loss(logits, padded, self._settings.label_smoothing, self._settings.brier_weight)}

    def predict(self, rows: Sequence[DecisionRow]) -> list[quality.Prediction]:
        return quality.predict(self.model, rows)

    @staticmethod
    def score(model: DecisionModel, rows: Rows[DecisionRow], settings: Settings) -> dict[str, float]:
        return quality.metrics(quality.predict_all(model, rows))

    @staticmethod
    def gate_row(row: DecisionRow, settings: Settings) -> Labelled:
        return {"input": row["input"], "measure": "accuracy", "label": _labels(row)}

    def calibrate(self, predictions: list[quality.Prediction]) -> tuple[dict[str, float], list[quality.Prediction]]:
        temperature = quality.fit_temperature(predictions)
        self.model.head.rescale(temperature)
        return {"temperature": temperature}, [prediction.at(temperature) for prediction in predictions]

    @torch.no_grad()
    def head_drift(self, rows: Sequence[DecisionRow]) -> float:
        prompts = [prompt for row in rows for prompt in self.model.encode(row["input"]).prompts]
        heads = self.model.head, copy.deepcopy(self.model.head).bfloat16()
        exact, rounded = (head(self.model.backbone, prompts).float().softmax(-1) for head in heads)
        return (exact - rounded).abs().max().item()

    def save(self, to: Path) -> None:
        self._tuned.save(to)
        self.model.head.save(to)
