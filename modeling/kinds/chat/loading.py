"""Loads a chat model, and the reward model that is stored with it."""

from dataclasses import replace

from conf.schema import ChatSettings, EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.folder.source import Source, stored_source
from modeling.kinds.chat.frontend import Reward
from modeling.kinds.chat.model import ChatModel
from modeling.kinds.chat.output import OutputLayer
from modeling.kinds.chat.reward import load_reward
from modeling.network.loading import load_network

REWARD = "reward"  # the folder, inside a submission's own


def without_cache_or_graphs(engine: EngineSettings) -> EngineSettings:
    """Returns the settings for a chat model's other passes. Generation has a cache and graphs of its own."""
    return replace(engine, prefix_cache_mb=0, cuda_graphs=False)


def load_chat(
    source: Source, engine: EngineSettings, settings: ChatSettings, backend: Backend, reward: Reward | None = None
) -> ChatModel:
    network = load_network(source, backend, without_cache_or_graphs(engine))
    head = OutputLayer(network.hf_model, backend, engine, plain=network.is_plain)
    return ChatModel(network, head, source, settings, engine, reward)


def stored_reward(source: Source, settings: Settings, backend: Backend) -> Reward | None:
    if not settings.chat.reward:
        return None
    return load_reward(stored_source(source.folder / REWARD), settings.engine, settings.chat, backend).rate
