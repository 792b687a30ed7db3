"""A chat model: a network, its output layer and the engine, from a request to its replies."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from conf.schema import ChatSettings, EngineSettings
from modeling.backends.sampling import Choice, Draw
from modeling.folder.source import Source
from modeling.kinds.chat.defaults import GenerationConfig
from modeling.kinds.chat.encoder import Encoder
from modeling.kinds.chat.engine import Engine, Generation
from modeling.kinds.chat.memory import Memory, PathMemory, TreeMemory
from modeling.kinds.chat.output import OutputLayer
from modeling.kinds.chat.pieces import Candidate, ChatPiece, Usage
from modeling.kinds.chat.render import Renderer, Turn
from modeling.kinds.chat.reply import Reply
from modeling.kinds.chat.request import ChatRequest, Messages
from modeling.kinds.request import TokenCounts
from modeling.network.backbone import Backbone
from modeling.network.loading import Network

COMPARED_TOKENS = 16  # of each sample request, in the fidelity check
LEAST_CACHE_MB = 512  # of `chat.cache_mb`, where it is unset

Reward = Callable[[Sequence[Messages]], list[float]]


def reply_states(backbone: Backbone, turns: Sequence[Turn], unshared: bool = False, loops: bool = False) -> Tensor:
    """Returns the state that predicts each token of each reply."""
    hidden = backbone([turn.path[:-1] for turn in turns], unshared, loops)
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
        self.renderer.vocabulary = network.hf_model.config.get_text_config().vocab_size  # an adapter may change it
        backbone, backend = self.backbone, self.backbone.backend
        if settings.cache_mb:
            size = settings.cache_mb << 20
        else:
            size = backend.cache_bytes(backbone.token_bytes, LEAST_CACHE_MB)
        memory: Memory = TreeMemory(backbone, size, engine) if backbone.shares_prefixes else PathMemory(backbone, size)
        self.engine = Engine(memory, self._choose, settings.prefill_tokens or backend.prefill_tokens)
        own = GenerationConfig(source)
        self.encode = Encoder(self.renderer, self.engine, settings, own.defaults(settings))
        self.ends = set(own.end_tokens(self.renderer))

    @property
    def hf_model(self) -> PreTrainedModel:
        return self._network.hf_model

    def _choose(self, states: Tensor, draws: Sequence[Draw]) -> list[Choice]:
        return self.backbone.backend.sample(self.head(states), draws)

    def forward(self, turns: Sequence[Turn], unshared: bool = False) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of each token of each reply, and whether it was the likeliest."""
        states = reply_states(self.backbone, turns, unshared)
        return self.head.log_probabilities(states, reply_tokens(turns, self.backbone.device))

    @torch.no_grad()
    def outputs(self, batch: Sequence[ChatRequest]) -> list[Tensor]:
        """Returns next-token probabilities at places along each request's known reply, or else its prompt."""
        paths = [request.reference or request.prompt for request in batch]
        hidden, places = self.backbone(paths), []
        for request, row in zip(batch, hidden.rows, strict=True):
            first = len(request.prompt) - 1 if request.reference else len(row) // 2
            places.append(row[np.unique(np.linspace(first, len(row) - 1, COMPARED_TOKENS).astype(int))])
        probabilities = self.head(hidden.states[np.concatenate(places)]).softmax(-1).cpu()
        return list(probabilities.split([len(rows) for rows in places]))

    def generation(self, request: ChatRequest) -> Generation:
        """Returns a generation that can join the engine.

        Each sample draws from a stream of its own, so its batch does not matter.
        """
        streams, core = np.random.default_rng(request.seed).spawn(request.samples), self.renderer.tokenizer
        ends = {id for text, id in self.renderer.controls.items() if text in request.stop}  # no text shows them
        ends |= set() if request.ignore_eos else self.ends
        return Generation(request, [Reply(request, random, core.backend_tokenizer, ends) for random in streams])

    def generate(self, batch: Sequence[ChatRequest]) -> list[Generation]:
        self.engine.generations += (generations := [self.generation(request) for request in batch])
        while self.engine.generations:
            self.engine.step()
        if errors := [generation.error for generation in generations if generation.error]:
            raise errors[0]
        return generations

    def run(self, batch: Sequence[ChatRequest]) -> list[ChatPiece]:
        return [self.next_piece(generation) for generation in self.generate(batch)]

    def next_piece(self, generation: Generation) -> ChatPiece:
        """Returns what the caller can be told after a step. It has no choices if there is nothing to tell yet."""
        if not generation.running:
            return self._last_piece(generation)
        if not generation.request.stream or generation.request.is_ranked:
            return ChatPiece([])
        deltas = (reply.delta(index) for index, reply in enumerate(generation.replies))
        return ChatPiece([delta for delta in deltas if delta.text or delta.finish_reason])

    def _last_piece(self, generation: Generation) -> ChatPiece:
        request, replies, candidates = generation.request, generation.replies, None
        prompt_tokens, reply_tokens = len(request.prompt), sum(reply.length for reply in replies)
        if request.is_ranked:
            ranked = sorted(zip(self._scores(generation), replies, strict=True), key=lambda pair: -pair[0])
            replies = [reply for _, reply in ranked[: request.n]]
            if request.scores:
                candidates = [Candidate(reply.text, score) for score, reply in ranked]
        usage = Usage(prompt_tokens, reply_tokens, prompt_tokens + reply_tokens)
        counts = TokenCounts(prompt_tokens, reply_tokens, generation.cached_tokens or 0)
        return ChatPiece([reply.delta(index) for index, reply in enumerate(replies)], usage, candidates, counts=counts)

    def _scores(self, generation: Generation) -> list[float]:
        if not self._reward:
            return [reply.log_likelihood / reply.length for reply in generation.replies]
        history = generation.request.messages or []
        return self._reward([[*history, {"role": "assistant", "content": r.text}] for r in generation.replies])
