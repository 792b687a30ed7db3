"""Learns a model's FP4 codes against its own BF16 outputs: loss = KL(teacher, student)."""

import functools
import tempfile
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from conf.errors import InputError
from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.families.table import takes_trees
from modeling.folder.source import Source, stored_source
from modeling.kinds.lookup import kind_named, load_model, uncached
from modeling.network.backbone import Backbone
from modeling.network.loading import Network, load_config
from quant.checkpoint import is_fp4
from quant.layers import blocks, decoder_of, linears, sibling_groups
from quant.learning import LearnedFP4, WeightedHessians
from quant.quantize import dense_layers, round_together
from train import distributed
from train.data.order import batch_at, share_out
from train.data.staging import Row, Rows
from train.recipes.base import Group, Objective, Recipe
from train.recipes.schedule import Schedule


def check_base(settings: Settings, base: Source) -> str:
    """Returns the schedule that the run will follow."""
    if is_fp4(base.weights):
        raise InputError(f"{base.base} is in FP4 already, and distilling needs its BF16 form as the teacher.")
    if settings.train.strategy == "fsdp":
        raise InputError("train.strategy=fsdp does not suit distilling, which holds the whole teacher: use ddp.")
    return settings.train.schedule if takes_trees(load_config(base).get_text_config()) else "plain"


class DistilRecipe(Recipe[Row, dict[str, float]]):
    objective = Objective("kl")
    starts_well = True

    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend)
        self.settings, self._backend, kind = settings, backend, kind_named(self.kind)
        if base.adapter:  # the teacher is the merged model, as it is served
            self._scratch = tempfile.TemporaryDirectory()
            kind.write(base, kind.dense(base).bfloat16(), {}, Path(self._scratch.name))
            base = replace(stored_source(Path(self._scratch.name)), forced_plain=base.is_plain)
        self._source = base
        self._teacher = [load_model(base, self.kind, uncached(), backend)]  # in a list, so that it is no submodule
        hf_model, unstorable = kind.quantizable(base)
        left_dense = dense_layers(hf_model, settings.distil.keep_dense, unstorable)
        found = {name: x for prefix, block in blocks(hf_model).items() for name, x in linears(block, prefix).items()}
        if not (chosen := {name: layer for name, layer in found.items() if name not in left_dense}):
            raise InputError(f"No layer of {base.base} can be quantised: {next(iter(left_dense.values()))}.")
        hf_model.to(backend.device, torch.float32)
        self._siblings, self._layers = sibling_groups(chosen), {name: LearnedFP4(x) for name, x in chosen.items()}
        for name, layer in self._layers.items():
            hf_model.set_submodule(name, layer)
        trees = settings.train.schedule == "prefix" and not base.is_plain
        backbone = Backbone(decoder_of(hf_model), backend, trees, pads=not base.is_plain)
        self.model, self.schedule = self.student(Network(hf_model, backbone, base.is_plain), base), backbone.schedule

    @property
    def teacher(self) -> Any:
        return self._teacher[0]

    @abstractmethod
    def student(self, network: Network, source: Source) -> torch.nn.Module:
        """Returns the kind's model on this network."""

    @abstractmethod
    def logits(self, model: Any, rows: Sequence[Row]) -> Tensor:
        """Returns [outputs, classes] for completed rows. A class that an output lacks has -inf."""

    def study(self, rows: Mapping[str, Rows[Row]], format_version: int) -> None:
        self.rows = rows["train"]
        self._set_rounding(True)

    def _set_rounding(self, rounds: bool) -> None:
        for layer in self._layers.values():
            layer.rounds = rounds

    def start(self) -> None:
        """Calibrates the first codes, on rows that come after all those of the steps."""
        train, hessians = self.settings.train, WeightedHessians(self._layers, self._siblings, self._backend)
        position, tokens = (train.steps or 0) * train.batch_size, 0
        self._set_rounding(False)
        while tokens < self.settings.distil.calibration_tokens:
            rows = self.rows.read(batch_at(position, train.batch_size, len(self.rows), train.seed))
            batch, before = self.complete([{**row, "position": x} for x, row in enumerate(rows, position)]), self.tokens
            for piece in share_out(
                len(batch), distributed.workers(), distributed.rank(), train.micro_batch_size or len(batch)
            ):
                if mine := [batch[index] for index in piece]:
                    generator = torch.Generator().manual_seed(train.seed + mine[0]["position"])
                    hessians.add(functools.partial(self.logits, self.model, mine), generator)
            position, tokens = position + len(batch), tokens + sum(distributed.gather(self.tokens - before))
        self._round(hessians)
        self._set_rounding(True)

    @torch.no_grad()
    def _round(self, hessians: WeightedHessians) -> None:
        for tensor in (*hessians.sums.values(), *hessians.rows.values()):
            distributed.add_up(tensor)
        mobilities = hessians.mobilities()
        for group in self._siblings:
            hessian, matrices = hessians.sums.pop(group[0]), [self._layers[name].values for name in group]
            rounded = round_together(matrices, hessian if hessian.any() else None, "gptq", self._backend)
            for name, weight in zip(group, rounded, strict=True):
                (layer := self._layers[name]).begin_at(weight, *mobilities[name])
                for tensor in (layer.values, *layer.fitted().values()):
                    distributed.take_from_first(tensor)  # another device may have rounded otherwise

    def fitted_tensors(self) -> dict[str, Tensor]:
        return {f"{name}.{key}": x for name, layer in self._layers.items() for key, x in layer.fitted().items()}

    @property
    def tokens(self) -> int:  # type: ignore[override]
        return self.model.backbone.tokens_computed

    def groups(self) -> dict[str, Group]:
        return {
            "codes": Group([layer.values for layer in self._layers.values()], Schedule.of_body(self.settings.train))
        }

    def train(self, mode: bool = True) -> Self:
        return self  # the student computes as it will in service

    def forward(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        with torch.no_grad():
            wanted = self.logits(self.teacher, rows).log_softmax(-1)
        found, lacking = self.logits(self.model, rows).log_softmax(-1), wanted == -torch.inf
        kl = (wanted.exp() * (wanted - found).masked_fill(lacking, 0)).sum()
        return {"loss": kl, "agreement": (wanted.argmax(-1) == found.argmax(-1)).sum()}

    @torch.no_grad()
    def predict(self, rows: Sequence[Row]) -> list[dict[str, float]]:
        terms = self.forward(rows := self.complete(list(rows)))
        return [{"kl": terms["loss"].item(), "agreement": terms["agreement"].item(), "count": self.count(rows)}]

    @staticmethod
    def metrics(predictions: list[dict[str, float]]) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for prediction in predictions:
            totals.update(prediction)
        return {name: totals[name] / totals["count"] for name in ("kl", "agreement")}

    def save(self, to: Path) -> None:
        kind = kind_named(self.kind)
        kind.write(self._source, kind.stored(self._source), {name: x.fp4 for name, x in self._layers.items()}, to)
