"""Several chat models on one copy of a base's weights."""

import copy

from transformers import PreTrainedModel

from conf.errors import InputError
from conf.schema import EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.families.table import caches_trees
from modeling.folder.source import Source
from modeling.kinds.chat.loading import stored_reward, without_cache_or_graphs
from modeling.kinds.chat.model import ChatModel
from modeling.kinds.chat.output import OutputLayer
from modeling.network.adapter import beyond_plain_lora
from modeling.network.loading import adapted, load_weights, place
from quant.layers import decoder_of
from quant.linear import PackedLinear


def check_shareable(source: Source) -> None:
    """Refuses an adapter that writes into its base as it loads, which would change every other model on it."""
    if cause := beyond_plain_lora(source.adapter):
        raise InputError(f"chat.share_base=true needs plain LoRA on the blocks, and {source.folder} {cause}.")


class SharedBase:
    """Holds one base for many adapters. The first source brings the weights. Each later one must have the same."""

    def __init__(self, engine: EngineSettings, backend: Backend) -> None:
        self._engine, self._backend = engine, backend
        self._loaded: tuple[PreTrainedModel, OutputLayer] | None = None

    def adapt(self, source: Source, settings: Settings) -> ChatModel:
        hf_model, head = self._loaded = self._loaded or self._load(source)
        # PEFT wraps layers inside their parents, so only the parents are copied.
        leaves = [part for part in hf_model.modules() if isinstance(part, PackedLinear) or not any(part.children())]
        twin = copy.deepcopy(
            hf_model, {id(kept): kept for kept in (*leaves, *hf_model.parameters(), *hf_model.buffers())}
        )
        network = adapted(
            twin,
            source.adapter,
            self._backend,
            without_cache_or_graphs(self._engine),
            caches_trees(hf_model.config.get_text_config()),
        )
        return ChatModel(
            network, head, source, settings.chat, self._engine, stored_reward(source, settings, self._backend)
        )

    def _load(self, source: Source) -> tuple[PreTrainedModel, OutputLayer]:
        place(decoder_of(hf_model := load_weights(source)), self._backend, self._engine, fuse=False)
        return hf_model, OutputLayer(hf_model, self._backend, self._engine)
