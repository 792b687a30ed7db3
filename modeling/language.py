"""How the kinds that are built on a transformers model are read and written."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.schema import EngineSettings
from modeling import adapter
from modeling.backends.base import Backend
from modeling.kind import Kind
from modeling.network import Network, empty_model, load_config, load_weights, place
from modeling.placement import Footprint
from modeling.source import Source
from modeling.tree.backbone import Backbone
from modeling.tree.decoder import cached_values
from quant import checkpoint
from quant.nvfp4 import FP4Weight


class LanguageKind(Kind):
    def footprint(self, source: Source) -> Footprint:
        footprint, config = super().footprint(source), load_config(source).get_text_config()
        if not isinstance(getattr(config, "num_attention_heads", None), int):
            return footprint
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * config.hidden_size
        # What a Llama-style layer keeps for its backward pass, in BF16 values: norms hold FP32 copies.
        layer_bytes = 2 * (20 * config.hidden_size + 4 * inner)
        layers = config.num_hidden_layers * getattr(config, "total_ut_steps", 1)
        return replace(footprint, token_bytes=2 * cached_values(config), layer_bytes=layer_bytes, layers=layers)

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


def without_blocks(stock: Any, backend: Backend) -> Network:
    """For calibration, which takes the blocks to the device one at a time."""
    place(stock.get_decoder(), backend, EngineSettings(), fuse=False, skip_blocks=True)
    return Network(stock, Backbone(stock.get_decoder(), backend))
