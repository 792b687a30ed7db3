"""The `decision` kind, as the pipeline and the quantiser see it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from conf.schema import EngineSettings
from modeling.agreement import Agreement
from modeling.backends.base import Backend
from modeling.backends.cpu.backend import CpuBackend
from modeling.decision.model import DecisionModel
from modeling.language import LanguageKind, without_blocks
from modeling.network import Network, load_network
from modeling.source import Source
from modeling.tree.backbone import Backbone

_GENERAL_QUESTIONS = (
    {"type": "noul", "instructions": "Does the writer ask for something?"},
    {
        "type": "choice",
        "instructions": "What is the text mainly about?",
        "criteria": dict.fromkeys(["money", "travel", "science", "software", "daily life"]),
    },
    {"type": "score", "instructions": "How formal is it?", "criteria": ["casual", "neutral", "formal"]},
)


class DecisionKind(LanguageKind):
    markers = "decision.json", "decision_config.json", "readout.safetensors"
    fidelity = Agreement

    def ask_about(self, text: str, index: int) -> dict[str, Any]:
        return {"state": text, "questions": {"q": _GENERAL_QUESTIONS[index % len(_GENERAL_QUESTIONS)]}}

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> DecisionModel:
        return DecisionModel(load_network(source, backend, engine), source, engine)

    def write_rest(self, source: Source, stock: Any, to: Path) -> None:
        super().write_rest(source, stock, to)
        network = Network(stock, Backbone(stock.get_decoder(), CpuBackend(), share_prefixes=False))
        DecisionModel(network, source, EngineSettings()).head.save(to)

    def calibration(
        self, source: Source, stock: Any, dense: Any, batches: Iterable[list[Any]], backend: Backend
    ) -> Callable[[], object]:
        model = DecisionModel(without_blocks(stock, backend), source, EngineSettings())
        return lambda: [model.outputs(batch) for batch in batches]
