"""The `chat` kind, as the pipeline and the quantiser see it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from conf.schema import ChatSettings, EngineSettings, Settings
from modeling.agreement import Agreement
from modeling.backends.base import Backend
from modeling.chat.model import ChatModel, Reward
from modeling.chat.output import OutputLayer
from modeling.chat.request import sample_request
from modeling.chat.reward import RewardKind, check_reward, load_reward
from modeling.language import LanguageKind, without_blocks
from modeling.network import load_config, load_network
from modeling.placement import Footprint
from modeling.source import Source, open_source, stored_source
from modeling.tree.backbone import caches_trees

REWARD = "reward"  # the folder, inside a submission's own


@dataclass(frozen=True)
class TokenAgreement(Agreement):
    """The answers are next tokens, of which many are near ties."""

    default_gate: ClassVar = 0.7, 0.3


def beside_generation(engine: EngineSettings) -> EngineSettings:
    """Returns the settings for a chat model's other passes. Generation has a cache and graphs of its own."""
    return replace(engine, prefix_cache_mb=0, cuda_graphs=False)


def load_chat(
    source: Source, engine: EngineSettings, settings: ChatSettings, backend: Backend, reward: Reward | None = None
) -> ChatModel:
    trees = caches_trees(load_config(source).get_text_config())
    network = load_network(source, backend, beside_generation(engine), trees)
    return ChatModel(network, OutputLayer(network.stock, backend, engine), source, settings, engine, reward)


def stored_reward(source: Source, settings: Settings, backend: Backend) -> Reward | None:
    if not settings.chat.reward:
        return None
    return load_reward(stored_source(source.folder / REWARD), settings.engine, settings.chat, backend).rate


class ChatKind(LanguageKind):
    markers = ()
    fidelity = TokenAgreement
    fidelity_samples = 64

    def ask_about(self, text: str, index: int) -> dict[str, Any]:
        opening, _, rest = text.partition(". ")
        return sample_request([{"role": "user", "content": f"Go on from here: {opening}."}], rest)

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> ChatModel:
        return load_chat(source, engine, ChatSettings(), backend)

    def serve(self, source: Source, settings: Settings, backend: Backend) -> ChatModel:
        return load_chat(source, settings.engine, settings.chat, backend, stored_reward(source, settings, backend))

    def footprint(self, source: Source) -> Footprint:
        return replace(super().footprint(source), cache_setting="chat.cache_mb")

    def companions(self, settings: Settings, allowed: Sequence[str] | None) -> Callable[[Path], None]:
        if not settings.chat.reward:
            return super().companions(settings, allowed)
        check_reward(reward := open_source(settings.chat.reward, allowed=allowed), settings.chat)
        kind = RewardKind()
        return lambda folder: kind.write(reward, kind.dense(reward), {}, folder / REWARD)

    def calibration(
        self, source: Source, stock: Any, dense: Any, batches: Iterable[list[Any]], backend: Backend
    ) -> Callable[[], object]:
        backbone = without_blocks(stock, backend).backbone
        trees = [[request.reference or request.prompt for request in batch] for batch in batches]
        if getattr(stock.config, "total_ut_steps", 1) > 1:  # with its blocks off, a loop starts where the dense one did
            with torch.no_grad():
                ends = iter([x[None] for paths in trees for x in dense.backbone(paths, loops=True).states.unbind(1)])
            backbone.decoder.norm.register_forward_hook(lambda *_: next(ends))
        return lambda: [backbone(paths) for paths in trees]
