"""How the kinds that are built on a transformers model are read and written."""

import shutil
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel

from conf.schema import EngineSettings
from modeling.backends.base import Backend
from modeling.backends.placement import Footprint
from modeling.families.table import loop_count
from modeling.folder.source import Source
from modeling.kinds.base import EncodedT, Kind, ModelT
from modeling.network import adapter
from modeling.network.backbone import Backbone
from modeling.network.loading import Network, empty_model, load_config, load_weights, place
from modeling.tree.decoder import cached_values
from quant import checkpoint
from quant.nvfp4 import FP4Weight


class LanguageKind(Kind[ModelT, EncodedT]):
    def footprint(self, source: Source) -> Footprint:
        footprint, config = super().footprint(source), load_config(source).get_text_config()
        if not isinstance(getattr(config, "num_attention_heads", None), int):
            return footprint
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * config.hidden_size
        # What a Llama-style layer keeps for its backward pass, in BF16 values: norms hold FP32 copies.
        layer_bytes = 2 * (20 * config.hidden_size + 4 * inner)
        layers = config.num_hidden_layers * loop_count(config)
        return replace(footprint, token_bytes=2 * cached_values(config), layer_bytes=layer_bytes, layers=layers)

    def stored(self, source: Source) -> PreTrainedModel:
        return load_weights(source)

    def dense(self, source: Source) -> PreTrainedModel:
        hf_model = self.stored(source)
        if checkpoint.is_fp4(source.weights):
            checkpoint.expand(hf_model, empty_model(hf_model.config))
        return adapter.attach(hf_model, source.adapter).merge_and_unload() if source.adapter else hf_model

    def write(self, source: Source, hf_model: PreTrainedModel, fp4: dict[str, FP4Weight], to: Path) -> None:
        if fp4:
            checkpoint.write(hf_model, fp4, to)
        else:
            hf_model.save_pretrained(to)
        self.write_rest(source, hf_model, to)

    def copy(self, source: Source, to: Path) -> None:
        """Copies the FP4 base with its adapter beside it. Merged and rounded again, a light adapter would vanish."""
        for pattern in ("config.json", "generation_config.json", "hf_quant_config.json", "model*.safetensors*"):
            for path in source.weights.glob(pattern):
                shutil.copyfile(path, to / path.name)
        source.copy_adapter(to)
        self.write_rest(source, load_weights(source), to)

    def write_rest(self, source: Source, hf_model: PreTrainedModel, to: Path) -> None:
        """Writes all but the weights."""
        source.copy_tokenizer(to)


def without_blocks(hf_model: PreTrainedModel, backend: Backend) -> Network:
    """Moves all but the blocks to the device. Calibration takes the blocks there one at a time."""
    place(hf_model.get_decoder(), backend, EngineSettings(), fuse=False, skip_blocks=True)
    return Network(hf_model, Backbone(hf_model.get_decoder(), backend))
