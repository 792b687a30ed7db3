"""How the kinds that are built on a transformers model are read and written."""

import functools
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel

from conf.schema import EngineSettings
from modeling.backends.base import Backend
from modeling.backends.placement import FP4_SHARE, Footprint
from modeling.families.table import loop_count, max_positions, takes_trees
from modeling.folder.source import GENERATION_CONFIG, PLAIN_PATH, Source
from modeling.kinds.base import EncodedT, Kind, ModelT
from modeling.network import adapter, experts
from modeling.network import fp4 as fp4_folder
from modeling.network.backbone import Backbone
from modeling.network.loading import Network, load_config, load_tokenizer, load_weights, packs, place
from modeling.tree.decoder import cached_values
from quant.calibration import Hessians, in_whole_passes
from quant.checkpoint import is_fp4
from quant.layers import decoder_of, linears
from quant.nvfp4 import FP4Weight


class LanguageKind(Kind[ModelT, EncodedT]):
    def footprint(self, source: Source) -> Footprint:
        footprint, config = super().footprint(source), load_config(source).get_text_config()
        if is_fp4(source.weights) and not packs(source):
            footprint = replace(footprint, weight_bytes=int(footprint.weight_bytes / FP4_SHARE))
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

    def quantizable(self, source: Source) -> tuple[PreTrainedModel, dict[str, str]]:
        names = fp4_folder.stored_names(hf_model := self.stored(source))
        experts.split_all(hf_model)
        unnamed = [name for name in linears(hf_model) if name not in names]
        return hf_model, dict.fromkeys(unnamed, "checkpoints of its family store it in another shape")

    def dense(self, source: Source) -> PreTrainedModel:
        hf_model = load_weights(source, expand=True) if is_fp4(source.weights) else self.stored(source)
        return adapter.merged(hf_model, source.adapter) if source.adapter else hf_model

    def hessians(
        self,
        source: Source,
        hf_model: PreTrainedModel,
        dense: ModelT,
        batches: Sequence[Sequence[EncodedT]],
        backend: Backend,
    ) -> Hessians:
        if takes_trees(decoder_of(hf_model).config) and not source.is_plain:
            return super().hessians(source, hf_model, dense, batches, backend)
        experts.split_all(dense.hf_model)
        return functools.partial(in_whole_passes, dense.hf_model, lambda: list(map(dense.outputs, batches)), backend)

    def write(self, source: Source, hf_model: PreTrainedModel, fp4: dict[str, FP4Weight], to: Path) -> None:
        write_weights(hf_model, fp4, to)
        self.write_rest(source, hf_model, to)

    def copy(self, source: Source, to: Path) -> None:
        """Copies the FP4 base with its adapter beside it. Merged and rounded again, a light adapter would vanish."""
        for pattern in ("config.json", "hf_quant_config.json", "model*.safetensors*"):
            for path in source.weights.glob(pattern):
                shutil.copyfile(path, to / path.name)
        source.copy_adapter(to)
        self.write_rest(source, load_weights(source), to)

    def write_rest(self, source: Source, hf_model: PreTrainedModel, to: Path) -> None:
        """Writes all but the weights."""
        source.copy_tokenizer(to)
        (to / GENERATION_CONFIG).unlink(missing_ok=True)  # transformers has written a blank one
        for name in (GENERATION_CONFIG, PLAIN_PATH):
            source.copy_file(name, to)


def plain_paths(source: Source, texts: Sequence[str]) -> list[tuple[int, ...]]:
    """Returns each text's tokens, as far as the model takes them."""
    tokenizer, most = load_tokenizer(source), max_positions(load_config(source).get_text_config(), 1 << 16)
    return [tuple(tokenizer.encode(text)[:most]) for text in texts]


def write_weights(hf_model: PreTrainedModel, fp4: dict[str, FP4Weight], to: Path) -> None:
    if fp4:
        fp4_folder.write(hf_model, fp4, to)
    else:
        hf_model.save_pretrained(to)


def without_blocks(hf_model: PreTrainedModel, backend: Backend) -> Network:
    """Moves all but the blocks to the device. Calibration takes the blocks there one at a time."""
    place(decoder := decoder_of(hf_model), backend, EngineSettings(), fuse=False, skip_blocks=True)
    return Network(hf_model, Backbone(decoder, backend))
