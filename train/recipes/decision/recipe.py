"""LoRA and a head for decisions: smoothed cross-entropy plus a Brier term, then a temperature."""

import copy
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.folder.gate_rows import Labelled
from modeling.folder.source import Source
from modeling.kinds.decision.encoder import Encoder, NewHead
from modeling.kinds.decision.model import DecisionModel
from modeling.kinds.decision.novelty import Impressions, Novelty
from modeling.kinds.lookup import uncached
from modeling.kinds.samples import shipped
from modeling.network.loading import load_config
from train.data.decisions import DecisionReader, DecisionRow
from train.data.labels import is_multi_label
from train.data.order import batch_at
from train.data.staging import Rows, by_input
from train.recipes import tuning
from train.recipes.base import DataSpec, Findings, Group, Objective, Recipe, Span
from train.recipes.decision import quality, report, thresholds
from train.recipes.decision.defaults import defaults_for
from train.recipes.decision.survey import Survey, options_key, survey
from train.recipes.schedule import Schedule

KNOWN_ROWS, KNOWN_TOKENS = 4096, 1 << 16  # the most training texts, and tokens of them, by which novelty is judged
LEAST_KNOWN_ROWS, LEAST_HELD_OUT = 32, 16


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
    objective = Objective("brier")  # the NLL of an uncalibrated model rises while its answers still improve
    metrics = staticmethod(quality.metrics)

    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend)
        self._settings, self._all_settings, self._base = settings.train, settings, base
        self._tuned = tuning.TrainableModel(settings, base, backend, settings.train.schedule == "prefix")
        self.model = DecisionModel(self._tuned.network, base, uncached(), NewHead.on(base, settings.model.head))
        self.schedule = self.model.backbone.schedule
        self._rows: Mapping[str, Rows[DecisionRow]] = {}
        self._survey: Survey | None = None  # a run of an earlier format has none

    def study(self, rows: Mapping[str, Rows[DecisionRow]], format_version: int) -> None:
        settings, self._rows = self._all_settings, rows
        head = NewHead(settings.model.head)
        if format_version >= 3:
            self._survey = found = survey(rows["train"])
            prompt = settings.decision.prompt
            options_first = found.has_varied_options if prompt == "auto" else prompt == "options_first"
            trained = replace(found.trained, text_column=settings.data.text_column)
            head = NewHead(self.model.encode.head, trained, found.probes, options_first)
        self.model = DecisionModel(self._tuned.network, self._base, uncached(), head)

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[DecisionRow]:
        groups = ("head", "lora") if settings.model.head == "joint" else ("lora",)
        head = replace(NewHead.on(base, settings.model.head), options_first=settings.decision.prompt == "options_first")
        measure, schedule = by_input(Encoder(base, head)), tuning.check_base(settings, base)
        return DataSpec(
            DecisionReader(settings.data),
            measure,
            schedule,
            groups,
            lambda: shipped("decision"),
            sample_batch_size=8,
            defaults=defaults_for(load_config(base)),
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

    def complete(self, batch: list[DecisionRow]) -> list[DecisionRow]:
        """Shuffles the options that differ from row to row, for a head that could otherwise learn their places."""
        if self._survey and self.model.encode.head == "readout":
            for row in batch:
                chance = random.Random(f"{self._settings.seed} {row['position']}")
                for body in row["input"]["questions"].values():
                    if body["type"] == "choice" and options_key(body) not in self._survey.usual_options:
                        options = list(dict(body["criteria"]).items())  # type: ignore[arg-type]
                        body["criteria"] = dict(chance.sample(options, len(options)))
        return batch

    def count(self, rows: Sequence[DecisionRow]) -> int:
        return sum(len(row["targets"]) for row in rows)

    def forward(self, rows: Sequence[DecisionRow]) -> dict[str, Tensor]:
        computed = self.model.backbone.tokens_computed
        logits = self.model([self.model.encode(row["input"]) for row in rows]).logits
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
        temperature = self.model.head.rescale(quality.fit_temperature(predictions))
        predictions = [prediction.at(temperature) for prediction in predictions]
        if not self._survey:
            return {"temperature": temperature}, predictions
        trained, accuracy = self.model.encode.trained, self._all_settings.decision.min_accuracy
        yes = thresholds.yes_thresholds(predictions) if trained.questions and is_multi_label(trained.parsed) else {}
        predictions = [replace(p, threshold=yes.get(p.question)) for p in predictions]
        cutoffs = thresholds.cutoffs(predictions)
        self.model.encode.trained = replace(trained, thresholds=yes, cutoffs=cutoffs, min_accuracy=accuracy)
        self.model.review_below(accuracy)
        self.model.novelty = self._fit_novelty()
        return {"temperature": temperature}, predictions

    def _fit_novelty(self) -> Novelty | None:
        train, held_out = self._rows["train"], self._rows["validation"]
        if len(train) < LEAST_KNOWN_ROWS or len(held_out) < LEAST_HELD_OUT:
            return None
        seen = (self._settings.steps or 0) * self._settings.batch_size  # so that a short run stays short
        count = min(len(train), KNOWN_ROWS, max(seen, LEAST_KNOWN_ROWS))
        known = train.select(batch_at(0, count, len(train), self._settings.seed))
        vectors = self._impressions(known, LEAST_KNOWN_ROWS).vectors
        return Novelty.fit(vectors, self._impressions(held_out, LEAST_HELD_OUT))

    def _impressions(self, rows: Rows[DecisionRow], least: int) -> Impressions:
        """Reads as many rows as KNOWN_TOKENS pays for, but `least` rows at least."""
        parts, start = [], self.model.backbone.tokens_computed
        size = 4 * (self._settings.micro_batch_size or self._settings.batch_size)  # as in an evaluation
        for batch in rows.batches(size):
            parts.append(self.model.impressions([self.model.encode(row["input"]) for row in batch]))
            if self.model.backbone.tokens_computed - start > KNOWN_TOKENS and size * len(parts) >= least:
                break
        return Impressions.joined(parts)

    def findings(self, predictions: list[quality.Prediction]) -> Findings:
        return report.findings(self.model, predictions)

    @torch.no_grad()
    def head_drift(self, rows: Sequence[DecisionRow]) -> float:
        batch = [self.model.encode(row["input"]) for row in rows]
        prompts = [prompt for encoded in batch for prompt in encoded.prompts]
        heads = self.model.head, copy.deepcopy(self.model.head).bfloat16()
        with self.model.seeing(batch):
            exact, rounded = (head(self.model.backbone, prompts)[0].float().softmax(-1) for head in heads)
        return (exact - rounded).abs().max().item()

    def save(self, to: Path) -> None:
        self._tuned.save(to)
        self.model.save(to)
        if self._survey:
            self.model.encode.trained.write(to)
