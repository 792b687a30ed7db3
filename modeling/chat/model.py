"""A chat model: a network, its output layer and the engine, from a request to its replies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import ChatSettings, EngineSettings
from modeling.chat.encoder import Encoder
from modeling.chat.engine import Engine, Generation
from modeling.chat.memory import Memory, PathMemory, TreeMemory
from modeling.chat.output import OutputLayer
from modeling.chat.render import Renderer, Turn
from modeling.chat.reply import Reply
from modeling.chat.request import ChatRequest, Messages
from modeling.network import Network
from modeling.sampling import Choice, Draw
from modeling.source import Source
from modeling.tree.backbone import Backbone

COMPARED_TOKENS = 16  # of each sample request, in the fidelity check
LEAST_CACHE_MB = 512  # of `chat.cache_mb`, where it is unset

Reward = Callable[[Sequence[Messages]], list[float]]


def reply_states(backbone: Backbone, turns: Sequence[Turn], apart: bool = False, loops: bool = False) -> Tensor:
    """For each token of each reply, the state that predicts it."""
    hidden = backbone([turn.path[:-1] for turn in turns], apart, loops)
    rows = np.concatenate([row[turn.start - 1 :] for row, turn in zip(hidden.rows, turns, strict=True)])
    return hidden.states[torch.as_tensor(rows, device=backbone.device)]


def reply_tokens(turns: Sequence[Turn], device: torch.device) -> Tensor:
    return torch.tensor([token for turn in turns for token in turn.reply], device=device)


class ChatModel(nn.Module):
    def __init__(
        self,
        network: Network,
        head: OutputLayer,
        source: Source,
        settings: ChatSettings,
        engine: EngineSettings,
        reward: Reward | None = None,
    ) -> None:
        super().__init__()
        self._network, self.backbone, self.head, self._reward = network, network.backbone, head, reward
        self.renderer = Renderer(source, settings.template)
        backbone, backend = self.backbone, self.backbone.backend
        size = (
            settings.cache_mb << 20 if settings.cache_mb else backend.cache_bytes(backbone.token_bytes, LEAST_CACHE_MB)
        )
        memory: Memory = TreeMemory(backbone, size, engine) if backbone.shares_prefixes else PathMemory(backbone, size)
        self.engine = Engine(memory, self._choose, settings.prefill_tokens or backend.prefill_tokens)
        self.encode = Encoder(self.renderer, self.engine, settings)
        named = network.stock.generation_config.eos_token_id
        self._ends = {*(named if isinstance(named, list) else [named]), self.renderer.tokenizer.eos_token_id}

    @property
    def stock(self) -> Any:
        return self._network.stock

    def _choose(self, states: Tensor, draws: Sequence[Draw]) -> list[Choice]:
        return self.backbone.backend.sample(self.head(states), draws)

    def forward(self, turns: Sequence[Turn], apart: bool = False) -> tuple[Tensor, Tensor]:
        """The log-probability of each token of each reply, and whether it was the likeliest."""
        states = reply_states(self.backbone, turns, apart)
        return self.head.log_probabilities(states, reply_tokens(turns, self.backbone.device))

    @torch.no_grad()
    def outputs(self, batch: Sequence[ChatRequest]) -> list[Tensor]:
        """For each request, the next token's probabilities at places along its known reply, or else its prompt."""
        paths = [request.reference or request.prompt for request in batch]
        hidden, places = self.backbone(paths), []
        for request, row in zip(batch, hidden.rows, strict=True):
            first = len(request.prompt) - 1 if request.reference else len(row) // 2
            places.append(row[np.unique(np.linspace(first, len(row) - 1, COMPARED_TOKENS).astype(int))])
        probabilities = self.head(hidden.states[np.concatenate(places)]).softmax(-1).cpu()
        return list(probabilities.split([len(rows) for rows in places]))

    def generation(self, request: ChatRequest) -> Generation:
        """Ready to join the engine. Each sample draws from a stream of its own, so its batch does not matter."""
        streams, core = np.random.default_rng(request.seed).spawn(request.samples), self.renderer.tokenizer
        return Generation(request, [Reply(request, random, core.backend_tokenizer, self._ends) for random in streams])

    def generate(self, batch: Sequence[ChatRequest]) -> list[Generation]:
        self.engine.generations += (generations := [self.generation(request) for request in batch])
        while self.engine.generations:
            self.engine.step()
        if errors := [generation.error for generation in generations if generation.error]:
            raise errors[0]
        return generations

    def run(self, batch: Sequence[ChatRequest]) -> list[dict[str, Any]]:
        return [self.news(generation) for generation in self.generate(batch)]

    def news(self, generation: Generation) -> dict[str, Any]:
        """What its caller can be told after a step: `choices`, and with the last of them `usage`."""
        request, replies = generation.request, generation.replies
        if generation.running:
            live = request.stream and not request.is_ranked
            choices = [{"index": index} | reply.news() for index, reply in enumerate(replies) if live]
            return {"choices": [choice for choice in choices if choice["text"] or choice["finish_reason"]]}
        usage = {"prompt_tokens": len(request.prompt), "completion_tokens": sum(reply.length for reply in replies)}
        last: dict[str, Any] = {"usage": usage | {"total_tokens": sum(usage.values())}}
        if request.is_ranked:
            ranked = sorted(zip(self._scores(generation), replies, strict=True), key=lambda pair: -pair[0])
            replies = [reply for _, reply in ranked[: request.n]]
            if request.scores:
                last["x_candidates"] = [{"text": reply.text, "score": score} for score, reply in ranked]
        return last | {"choices": [{"index": index} | reply.news() for index, reply in enumerate(replies)]}

    def _scores(self, generation: Generation) -> list[float]:
        if not self._reward:
            return [reply.log_likelihood / reply.length for reply in generation.replies]
        history = generation.request.messages or []
        return self._reward([[*history, {"role": "assistant", "content": r.text}] for r in generation.replies])
