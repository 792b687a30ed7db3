"""All of a chat model that needs no weights: from a request to a generation, and from that to the pieces of a reply."""

from collections.abc import Callable, Sequence

import numpy as np

from conf.schema import ChatSettings
from modeling.folder.source import Source
from modeling.kinds.chat.defaults import GenerationConfig
from modeling.kinds.chat.encoder import Encoder, Room
from modeling.kinds.chat.engine import Generation
from modeling.kinds.chat.pieces import Candidate, ChatPiece, Usage
from modeling.kinds.chat.render import Renderer
from modeling.kinds.chat.reply import Reply
from modeling.kinds.chat.request import ChatRequest, Messages
from modeling.kinds.chat.structure.constraint import Compiler
from modeling.kinds.chat.structure.shaping import Shaper
from modeling.kinds.request import TokenCounts

Reward = Callable[[Sequence[Messages]], list[float]]


class Frontend:
    def __init__(
        self, source: Source, renderer: Renderer, room: Room, settings: ChatSettings, reward: Reward | None
    ) -> None:
        self.renderer, self._reward, own = renderer, reward, GenerationConfig(source)
        self.ends = set(own.end_tokens(renderer))
        self._shaper, self._compiler = Shaper(renderer, self.ends), Compiler(renderer, self.ends)
        self.encode = Encoder(renderer, room, self._shaper, settings, own.defaults(settings))

    def prepare(self) -> None:
        """Does at once what the first request with tools or a schema would otherwise wait for."""
        _ = self._shaper.syntax, self._compiler.vocabulary

    def generation(self, request: ChatRequest) -> Generation:
        """Returns a generation that can join an engine. It compiles any grammar, and may raise RequestError.

        Each sample draws from a stream of its own, so its batch does not matter.
        """
        streams, core = np.random.default_rng(request.seed).spawn(request.samples), self.renderer.tokenizer
        ends = {id for text, id in self.renderer.controls.items() if text in request.stop}  # no text shows them
        ends |= set() if request.ignore_eos else self.ends
        field = "tools" if request.reading and request.reading.tools else "response_format"
        constraint = self._compiler.compile(request.grammar, field) if request.grammar else None
        replies = [
            Reply(request, random, core.backend_tokenizer, ends, constraint.copy() if constraint else None)
            for random in streams
        ]
        return Generation(request, replies)

    def next_piece(self, generation: Generation) -> ChatPiece:
        """Returns what the caller can be told after a step. It has no choices if there is nothing to tell yet."""
        if not generation.running:
            return self._last_piece(generation)
        if not generation.request.stream or generation.request.is_ranked:
            return ChatPiece([], _usage(generation))
        deltas = (reply.delta(index) for index, reply in enumerate(generation.replies))
        told = [d for d in deltas if d.text or d.thoughts or d.calls or d.logprobs or d.finish_reason]
        return ChatPiece(told, _usage(generation))

    def _last_piece(self, generation: Generation) -> ChatPiece:
        request, replies, candidates = generation.request, generation.replies, None
        if request.is_ranked:
            ranked = sorted(zip(self._scores(generation), replies, strict=True), key=lambda pair: -pair[0])
            replies = [reply for _, reply in ranked[: request.n]]
            if request.scores:
                candidates = [Candidate(reply.text, score) for score, reply in ranked]
        deltas, usage = [reply.delta(index) for index, reply in enumerate(replies)], _usage(generation)
        counts = TokenCounts(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
        return ChatPiece(deltas, usage, True, candidates, counts=counts)

    def _scores(self, generation: Generation) -> list[float]:
        if not self._reward:
            return [reply.log_likelihood / max(1, reply.length) for reply in generation.replies]
        history = generation.request.messages or []
        return self._reward([[*history, {"role": "assistant", "content": r.text}] for r in generation.replies])


def _usage(generation: Generation) -> Usage:
    return Usage(
        len(generation.request.prompt),
        sum(reply.length for reply in generation.replies),
        generation.cached_tokens or 0,
        sum(reply.reasoning_tokens for reply in generation.replies),
    )
