"""Several chat models on one copy of a base's weights."""

import copy
from dataclasses import dataclass, replace

from transformers import PreTrainedModel

from conf.errors import InputError
from conf.schema import EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.families.table import takes_trees
from modeling.folder.source import Source
from modeling.kinds.chat.engine import Engine
from modeling.kinds.chat.loading import stored_reward, without_cache_or_graphs
from modeling.kinds.chat.model import ChatModel, new_engine
from modeling.kinds.chat.output import OutputLayer
from modeling.network import experts
from modeling.network.adapter import attach, beyond_plain_lora
from modeling.network.adapters import StackedAdapters
from modeling.network.loading import Network, adapted, load_weights, place
from modeling.private.peft_api import lora_factors
from modeling.tree.decoder import Decoder
from quant.layers import decoder_of
from quant.linear import PackedLinear


def check_shareable(source: Source) -> None:
    """Refuses an adapter that writes into its base as it loads, which would change every other model on it."""
    if cause := beyond_plain_lora(source.adapter):
        raise InputError(f"chat.share_base=true needs plain LoRA on the blocks, and {source.folder} {cause}.")


@dataclass(frozen=True)
class Batched:
    """Holds what the models share whose replies advance in the same step."""

    network: Network
    engine: Engine
    adapters: StackedAdapters


class SharedBase:
    """Holds one base for many adapters. The first source brings the weights. Each later one must have the same."""

    def __init__(self, engine: EngineSettings, backend: Backend) -> None:
        self._engine, self._backend = engine, backend
        self._loaded: tuple[PreTrainedModel, OutputLayer, Batched | None] | None = None

    def adapt(self, source: Source, settings: Settings) -> ChatModel:
        hf_model, head, batched = self._loaded = self._loaded or self._load(source, settings)
        reward = stored_reward(source, settings, self._backend)
        # PEFT wraps layers inside their parents, so only the parents are copied.
        leaves = [part for part in hf_model.modules() if isinstance(part, PackedLinear) or not any(part.children())]
        twin = copy.deepcopy(
            hf_model, {id(kept): kept for kept in (*leaves, *hf_model.parameters(), *hf_model.buffers())}
        )
        if not batched:
            network = adapted(twin, source.adapter, self._backend, without_cache_or_graphs(self._engine), True)
            return ChatModel(network, head, source, settings.chat, self._engine, reward)
        if source.adapter:
            attach(twin, source.adapter)
        number = batched.adapters.add(lora_factors(decoder_of(twin)))
        return ChatModel(batched.network, head, source, settings.chat, batched.engine, reward, number)

    def forget(self, model: ChatModel) -> None:
        if self._loaded and (batched := self._loaded[2]):
            batched.adapters.remove(model.adapter)

    def _load(self, source: Source, settings: Settings) -> tuple[PreTrainedModel, OutputLayer, Batched | None]:
        hf_model, backend = load_weights(source), self._backend
        # An expert gets only some of a pass's rows, so it could not tell their adapters.
        batches = takes_trees(hf_model.config.get_text_config()) and not experts.mixtures(hf_model)
        place(decoder := decoder_of(hf_model), backend, self._engine, fuse=False)
        head = OutputLayer(hf_model, backend, self._engine)
        if not batches:
            return hf_model, head, None
        adapters = StackedAdapters(decoder, Decoder(decoder, backend.device).dtype, backend.device)
        network = adapted(hf_model, None, backend, without_cache_or_graphs(self._engine), share_prefixes=True)
        network.backbone.use_adapters(adapters.select)
        # A graph would replay the adapters of the step that it was captured in.
        engine = new_engine(network.backbone, head, settings.chat, replace(self._engine, cuda_graphs=False))
        return hf_model, head, Batched(network, engine, adapters)
