"""The `decision` kind, as the pipeline and the quantiser see it."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from conf.schema import EngineSettings
from modeling import adapter
from modeling.agreement import Agreement
from modeling.backbone import Backbone
from modeling.decision.model import DecisionModel
from modeling.kind import Kind
from modeling.network import Network, empty_model, load_network, load_weights, place
from modeling.source import ADAPTER_CONFIG, Source
from quant import checkpoint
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


class DecisionKind(Kind):
    markers = "decision.json", "decision_config.json", "readout.safetensors"
    fidelity = Agreement

    def ask_about(self, text: str, index: int) -> dict[str, Any]:
        return {"state": text, "questions": {"q": _GENERAL_QUESTIONS[index % len(_GENERAL_QUESTIONS)]}}

    def load(self, source: Source, engine: EngineSettings, device: torch.device) -> DecisionModel:
        return DecisionModel(load_network(source, device, engine), source, engine)

    def stored(self, source: Source) -> Any:
        return load_weights(source)

    def dense(self, source: Source) -> Any:
        checkpoint.expand(stock := load_weights(source), empty_model(stock.config))
        return adapter.attach(stock, source.adapter).merge_and_unload() if source.adapter else stock

    def write(self, source: Source, stock: Any, fp4: dict[str, FP4Weight], to: Path) -> None:
        if fp4:
            checkpoint.write(stock, fp4, to)
        else:
            stock.save_pretrained(to)
        self._write_rest(source, stock, to)

    def copy(self, source: Source, to: Path) -> None:
        """An adapter stays beside its FP4 base: merged and rounded again, a light one would vanish."""
        for pattern in ("config.json", "hf_quant_config.json", "model*.safetensors*"):
            for path in source.weights.glob(pattern):
                shutil.copyfile(path, to / path.name)
        for name in (ADAPTER_CONFIG, adapter.WEIGHTS) if source.adapter else ():
            shutil.copyfile(source.folder / name, to / name)
        self._write_rest(source, load_weights(source), to)

    def _write_rest(self, source: Source, stock: Any, to: Path) -> None:
        source.copy_tokenizer(to)
        network = Network(stock, Backbone(stock.get_decoder(), torch.device("cpu"), share_prefixes=False))
        DecisionModel(network, source, EngineSettings()).head.save(to)

    def calibration(
        self, source: Source, stock: Any, dense: Any, batches: Iterable[list[Any]], device: torch.device
    ) -> Callable[[], object]:
        place(stock.get_decoder(), device, EngineSettings(), fuse=False, skip_blocks=True)
        model = DecisionModel(Network(stock, Backbone(stock.get_decoder(), device)), source, EngineSettings())
        return lambda: [model.outputs(batch) for batch in batches]
