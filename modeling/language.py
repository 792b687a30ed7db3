"""How the kinds that are built on a transformers model are read and written."""

import shutil
from pathlib import Path
from typing import Any

import torch

from conf.schema import EngineSettings
from modeling import adapter
from modeling.backbone import Backbone
from modeling.kind import Kind
from modeling.network import Network, empty_model, load_weights, place
from modeling.source import Source
from quant import checkpoint
from quant.nvfp4 import FP4Weight


class LanguageKind(Kind):
    def stored(self, source: Source) -> Any:
        return load_weights(source)

    def dense(self, source: Source) -> Any:
        stock = self.stored(source)
        if checkpoint.is_fp4(source.weights):
            checkpoint.expand(stock, empty_model(stock.config))
        return adapter.attach(stock, source.adapter).merge_and_unload() if source.adapter else stock

    def write(self, source: Source, stock: Any, fp4: dict[str, FP4Weight], to: Path) -> None:
        if fp4:
            checkpoint.write(stock, fp4, to)
        else:
            stock.save_pretrained(to)
        self.write_rest(source, stock, to)

    def copy(self, source: Source, to: Path) -> None:
        """An adapter stays beside its FP4 base: merged and rounded again, a light one would vanish."""
        for pattern in ("config.json", "generation_config.json", "hf_quant_config.json", "model*.safetensors*"):
            for path in source.weights.glob(pattern):
                shutil.copyfile(path, to / path.name)
        source.copy_adapter(to)
        self.write_rest(source, load_weights(source), to)

    def write_rest(self, source: Source, stock: Any, to: Path) -> None:
        """All but the weights."""
        source.copy_tokenizer(to)


def without_blocks(stock: Any, device: torch.device) -> Network:
    """For calibration, which takes the blocks to the device one at a time."""
    place(stock.get_decoder(), device, EngineSettings(), fuse=False, skip_blocks=True)
    return Network(stock, Backbone(stock.get_decoder(), device))
