"""The `decision` kind, as the pipeline and the quantiser see it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from transformers import PreTrainedModel

from conf.body import Body
from conf.schema import EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.backends.cpu.backend import CpuBackend
from modeling.folder.source import Source
from modeling.kinds.agreement import Agreement
from modeling.kinds.base import Distance, Measure
from modeling.kinds.decision.model import DecisionModel, Encoded
from modeling.kinds.decision.readout import ReadoutHead, ReadoutPrompt
from modeling.kinds.decision.request import Answer, DecisionReply
from modeling.kinds.language import LanguageKind, without_blocks
from modeling.network.backbone import Backbone
from modeling.network.loading import Network, load_network
from modeling.network.reference import reference_of
from quant.layers import decoder_of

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
    """Returns the share of the questions whose likeliest option is their label."""

    def likeliest(answer: Answer) -> str:
        chances = answer.get("probabilities") or {"true": answer["noul"], "false": 1 - answer["noul"]}
        return max(chances, key=chances.__getitem__)

    return sum(likeliest(reply.answers[name]) == label for name, label in labels.items()) / len(labels)


class DecisionKind(LanguageKind[DecisionModel, Encoded]):
    markers = "decision.json", "decision_config.json", "readout.safetensors"
    fidelity = Agreement
    measures: ClassVar = {"accuracy": Measure(of_reply=_accuracy)}

    def subject(self, body: Body) -> object:
        return body["state"]  # a table's question changes whenever the table gains a label

    def request_about(self, text: str, index: int) -> Body:
        return {"state": text, "questions": {"q": _GENERAL_QUESTIONS[index % len(_GENERAL_QUESTIONS)]}}

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> DecisionModel:
        return DecisionModel(load_network(source, backend, engine), source, engine)

    def distance(self, source: Source, settings: Settings) -> Distance:
        reference = reference_of(source)

        @torch.no_grad()
        def distance(model: DecisionModel, served: bool) -> float:
            errors = [reference.error(reference.states_of(model.backbone), reference.states)]
            if isinstance(model.head, ReadoutHead) and reference.logits:
                rows = sorted(set(reference.paths[0]))  # any tokens can stand for labels
                with model.backbone.uncounted():
                    found = model.head(model.backbone, [ReadoutPrompt(x, "", tuple(rows)) for x in reference.paths])
                errors.append(reference.error([found], [torch.stack([x[-1, rows] for x in reference.logits])]))
            return max(errors)

        return distance

    def write_rest(self, source: Source, hf_model: PreTrainedModel, to: Path) -> None:
        super().write_rest(source, hf_model, to)
        network = Network(hf_model, Backbone(decoder_of(hf_model), CpuBackend(), share_prefixes=False))
        DecisionModel(network, source, EngineSettings()).head.save(to)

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
