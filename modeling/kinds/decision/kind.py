"""The `decision` kind, as the pipeline and the quantiser see it."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, cast

import torch
from transformers import PreTrainedModel

from conf.body import Body
from conf.schema import EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.backends.cpu.backend import CpuBackend
from modeling.folder.source import Source
from modeling.kinds.agreement import Agreement
from modeling.kinds.base import Distance, Measure
from modeling.kinds.decision import clef, trained
from modeling.kinds.decision.encoder import Encoded
from modeling.kinds.decision.model import DecisionModel
from modeling.kinds.decision.novelty import Impressions, Novelty
from modeling.kinds.decision.readout import ReadoutHead, ReadoutPrompt
from modeling.kinds.decision.request import DecisionReply, chosen
from modeling.kinds.decision.spans import Branch
from modeling.kinds.language import LanguageKind, plain_paths, without_blocks, write_weights
from modeling.kinds.lookup import batches
from modeling.network import vision
from modeling.network.backbone import Backbone
from modeling.network.loading import Network, load_config, load_network
from modeling.network.reference import reference_of
from quant.layers import decoder_of
from quant.nvfp4 import FP4Weight

_GENERAL_QUESTIONS = (
    {"type": "noul", "instructions": "Does the writer ask for something?"},
    {
        "type": "choice",
        "instructions": "What is the text mainly about?",
        "criteria": dict.fromkeys(["money", "travel", "science", "software", "daily life"]),
    },
    {"type": "score", "instructions": "How formal is it?", "criteria": ["casual", "neutral", "formal"]},
)


def _accuracy(reply: DecisionReply, labels: Mapping[str, str]) -> float:
    """Returns the share of the questions whose answer is their label."""
    return sum(chosen(reply.answers[name])[0] == label for name, label in labels.items()) / len(labels)


class DecisionKind(LanguageKind[DecisionModel, Encoded]):
    markers = "decision.json", "decision_config.json", "readout.safetensors", clef.CONFIG
    fidelity = Agreement
    measures: ClassVar = {"accuracy": Measure(of_reply=_accuracy)}

    def subject(self, body: Body) -> object:
        """Leaves the questions out, since a table's question changes whenever the table gains a label."""
        return [body["state"], body["assets"]] if "assets" in body else body["state"]

    def request_about(self, text: str, index: int) -> Body:
        return {"state": text, "questions": {"q": _GENERAL_QUESTIONS[index % len(_GENERAL_QUESTIONS)]}}

    def as_plain_text(self, source: Source, dense: DecisionModel, texts: Sequence[str]) -> Iterable[Encoded]:
        """A language model that was never trained to decide may be put to any use."""
        if source.manifest or dense.encode.head != "readout":
            return
        like = dense.encode(self.request_about("Text", 0))
        for path in plain_paths(source, texts):
            prompt = replace(cast(ReadoutPrompt, like.prompts[0]), path=path)
            yield replace(like, prompts=[prompt], state=Branch(path, 0, len(path)), tokens=len(path))

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> DecisionModel:
        return DecisionModel(load_network(source, backend, engine), source, engine)

    def serve(self, source: Source, settings: Settings, backend: Backend) -> DecisionModel:
        model = self.load(source, settings.engine, backend)
        if settings.decision.min_accuracy is not None:
            model.review_below(settings.decision.min_accuracy)
        return model

    def distance(self, source: Source, settings: Settings) -> Distance:
        reference = reference_of(source)

        @torch.no_grad()
        def distance(model: DecisionModel, served: bool) -> float:
            errors = [reference.error(reference.states_of(model.backbone), reference.states)]
            if isinstance(model.head, ReadoutHead) and reference.logits:
                rows = sorted(set(reference.paths[0]))  # any tokens can stand for labels
                with model.backbone.uncounted():
                    found, _ = model.head(model.backbone, [ReadoutPrompt(x, "", tuple(rows)) for x in reference.paths])
                errors.append(reference.error([found], [torch.stack([x[-1, rows] for x in reference.logits])]))
            return max(errors)

        return distance

    def write(self, source: Source, hf_model: PreTrainedModel, fp4: dict[str, FP4Weight], to: Path) -> None:
        """Keeps the vision encoder of a base that can see, in the layout of that base."""
        if not vision.can_see(config := load_config(source)):
            return super().write(source, hf_model, fp4, to)
        whole = vision.with_tower(hf_model, vision.load_tower(source.weights, config), config)
        write_weights(whole, {vision.DECODER + name.removeprefix("model."): x for name, x in fp4.items()}, to)
        self.write_rest(source, hf_model, to)

    def write_rest(self, source: Source, hf_model: PreTrainedModel, to: Path) -> None:
        super().write_rest(source, hf_model, to)
        network = Network(hf_model, Backbone(decoder_of(hf_model), CpuBackend(), share_prefixes=False))
        DecisionModel(network, source, EngineSettings()).save(to)
        if (source.folder / trained.FILE).exists():
            shutil.copyfile(source.folder / trained.FILE, to / trained.FILE)

    def refit(self, load: Callable[[], DecisionModel], held_out: Sequence[Body], folder: Path) -> None:
        """Rounding moves every text a little away from the training texts, so the limit of novelty moves too."""
        if novelty := Novelty.load(folder):
            model = load()
            parts = (model.impressions(cast(list[Encoded], batch)) for batch in batches(model, held_out))
            novelty.limited_by(Impressions.joined(parts)).save(folder)

    def calibration(
        self,
        source: Source,
        hf_model: PreTrainedModel,
        dense: DecisionModel,
        batches: Iterable[Sequence[Encoded]],
        backend: Backend,
    ) -> Callable[[], object]:
        model = DecisionModel(without_blocks(hf_model, backend), source, EngineSettings())
        return lambda: [model.outputs(batch) for batch in batches]
