"""A chat model: a network, its output layer and the engine, from a request to its replies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from conf.schema import ChatSettings, EngineSettings
from modeling.folder.source import Source
from modeling.kinds.chat.engine import Engine, Generation
from modeling.kinds.chat.frontend import Frontend, Reward
from modeling.kinds.chat.memory import PathMemory, TreeMemory
from modeling.kinds.chat.output import OutputLayer
from modeling.kinds.chat.pieces import ChatPiece
from modeling.kinds.chat.render import Renderer, Turn
from modeling.kinds.chat.request import ChatRequest
from modeling.network.backbone import Backbone
from modeling.network.loading import Network
from modeling.tree.packing import on_adapter

COMPARED_TOKENS = 16  # of each sample request, in the fidelity check
LEAST_CACHE_MB = 512  # of `chat.cache_mb`, where it is unset


def reply_states(backbone: Backbone, turns: Sequence[Turn], unshared: bool = False, loops: bool = False) -> Tensor:
    """Returns the state that predicts each token of each reply."""
    hidden = backbone([turn.path[:-1] for turn in turns], unshared, loops)
    rows = np.concatenate([row[turn.start - 1 :] for row, turn in zip(hidden.rows, turns, strict=True)])
    return hidden.states[torch.as_tensor(rows, device=backbone.device)]


def reply_tokens(turns: Sequence[Turn], device: torch.device) -> Tensor:
    return torch.tensor([token for turn in turns for token in turn.reply], device=device)


def new_engine(backbone: Backbone, head: OutputLayer, settings: ChatSettings, engine: EngineSettings) -> Engine:
    backend = backbone.backend
    size = settings.cache_mb << 20 if settings.cache_mb else backend.cache_bytes(backbone.token_bytes, LEAST_CACHE_MB)
    prefill_tokens = settings.prefill_tokens or backend.prefill_tokens
    if not backbone.shares_prefixes:
        return Engine(PathMemory(backbone, size), head, backend.sample, prefill_tokens)
    draft_tokens = backend.draft_tokens if settings.draft_tokens is None else settings.draft_tokens
    draft_tokens = 0 if backbone.recurrent else draft_tokens  # a state cannot be taken back
    return Engine(TreeMemory(backbone, size, engine), head, backend.sample, prefill_tokens, draft_tokens)


class ChatModel(nn.Module):
    def __init__(
        self,
        network: Network,
        head: OutputLayer,
        source: Source,
        settings: ChatSettings,
        engine: EngineSettings | Engine,
        reward: Reward | None = None,
        adapter: int = 0,
    ) -> None:
        """Models that share a base are given one engine, and each the number of its `adapter`."""
        super().__init__()
        self._network, self.backbone, self.head, self.adapter = network, network.backbone, head, adapter
        self.engine = engine if isinstance(engine, Engine) else new_engine(self.backbone, head, settings, engine)
        self.renderer = Renderer(source, settings.template)
        self.renderer.vocabulary = network.hf_model.config.get_text_config().vocab_size  # an adapter may change it
        self.frontend = frontend = Frontend(source, self.renderer, self.engine, settings, reward)
        self.encode, self.ends, self.next_piece = frontend.encode, frontend.ends, frontend.next_piece

    @property
    def hf_model(self) -> PreTrainedModel:
        return self._network.hf_model

    def forward(self, turns: Sequence[Turn], unshared: bool = False) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of each token of each reply, and whether it was the likeliest."""
        own = [replace(turn, path=on_adapter(turn.path, self.adapter)) for turn in turns]
        states = reply_states(self.backbone, own, unshared)
        return self.head.log_probabilities(states, reply_tokens(turns, self.backbone.device))

    @torch.no_grad()
    def log_likelihood(self, turn: Turn) -> float:
        return self([turn])[0].sum().item()

    @torch.no_grad()
    def outputs(self, batch: Sequence[ChatRequest]) -> list[Tensor]:
        """Returns next-token probabilities at places along each request's known reply, or else its prompt."""
        paths = [on_adapter(request.reference or request.prompt, self.adapter) for request in batch]
        hidden, places = self.backbone(paths), []
        for request, row in zip(batch, hidden.rows, strict=True):
            first = len(request.prompt) - 1 if request.reference else len(row) // 2
            places.append(row[np.unique(np.linspace(first, len(row) - 1, COMPARED_TOKENS).astype(int))])
        probabilities = self.head(hidden.states[np.concatenate(places)]).softmax(-1).cpu()
        return list(probabilities.split([len(rows) for rows in places]))

    def generation(self, request: ChatRequest) -> Generation:
        return replace(self.frontend.generation(request), adapter=self.adapter)

    def generate(self, batch: Sequence[ChatRequest]) -> list[Generation]:
        self.engine.generations += (generations := [self.generation(request) for request in batch])
        while self.engine.generations:
            self.engine.step()
        if errors := [generation.error for generation in generations if generation.error]:
            raise errors[0]
        return generations

    def run(self, batch: Sequence[ChatRequest]) -> list[ChatPiece]:
        return [self.next_piece(generation) for generation in self.generate(batch)]
