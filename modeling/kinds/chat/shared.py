"""Several chat models on one copy of a base's weights."""

import copy
import json
import re

from safetensors import safe_open
from transformers import PreTrainedModel

from conf.errors import InputError
from conf.schema import EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.families.table import caches_trees
from modeling.folder.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from modeling.kinds.chat.loading import stored_reward, without_cache_or_graphs
from modeling.kinds.chat.model import ChatModel
from modeling.kinds.chat.output import OutputLayer
from modeling.network.loading import adapted, load_weights, place
from quant.linear import PackedLinear

IN_A_BLOCK = re.compile(r".*\.\d+\..*\.lora_[AB]\.weight")


def check_shareable(source: Source) -> None:
    """Refuses an adapter that writes into its base as it loads, which would change every other model on it."""
    if not source.adapter:
        return
    start = json.loads((source.adapter / ADAPTER_CONFIG).read_bytes()).get("init_lora_weights", True)
    with safe_open(source.adapter / ADAPTER_WEIGHTS, "pt") as file:
        others = [name for name in file.keys() if not IN_A_BLOCK.fullmatch(name)]  # noqa: SIM118
    if others or start not in (True, False, "gaussian"):
        cause = f"holds {others[0]}" if others else f"has init_lora_weights={start}"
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
        place((hf_model := load_weights(source)).get_decoder(), self._backend, self._engine, fuse=False)
        return hf_model, OutputLayer(hf_model, self._backend, self._engine)
