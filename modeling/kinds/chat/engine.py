"""Continuous batching: each step gives every running reply one more token, and new prompts one more chunk."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from modeling.backends.sampling import NOT_FINITE, Choice, Draw
from modeling.kinds.chat.memory import Memory
from modeling.kinds.chat.reply import Reply
from modeling.kinds.chat.request import ChatRequest
from modeling.tree.packing import Path, on_adapter

MIN_CHUNK = 32  # tokens that a prompt advances by, however many others there are
MOST_DRAFTED_ROWS = 12  # in a step that has more, wrong guesses cost more than right ones save
ECHO_ROWS = 256  # of a prompt, whose logits are held at once

Sample = Callable[[Tensor, Sequence[Draw]], list[Choice]]  # from logits to next tokens


@dataclass(eq=False)
class Generation:
    request: ChatRequest
    replies: list[Reply]
    error: Exception | None = None
    cancelled: bool = False  # any thread may set it
    cached_tokens: int | None = None  # of its prompt, as its first step found them
    adapter: int = 0  # its number, where several share the engine
    has_begun: bool = False  # its prompt has been computed

    @property
    def running(self) -> list[Reply]:
        return [] if self.error or self.cancelled else [reply for reply in self.replies if not reply.finish_reason]

    def begin(self, prompt: Sequence[Choice]) -> None:
        """Takes what `Reply.begin` takes."""
        self.has_begun = True
        for reply in self.replies:
            reply.begin(prompt)

    @property
    def scores_prompt(self) -> bool:
        return self.request.echo and self.request.logprobs is not None


Running = dict[Generation, list[Reply]]  # as they stood at the start of a step


class Row(NamedTuple):
    """Stands for the logits of one reply's next token. Those after each token of its draft follow them."""

    generation: Generation
    reply: Reply
    at: int
    draft: Path = ()


class Engine:
    def __init__(
        self,
        memory: Memory,
        head: Callable[[Tensor], Tensor],
        sample: Sample,
        prefill_tokens: int,
        draft_tokens: int = 0,
    ) -> None:
        self.memory, self._head, self._sample = memory, head, sample
        self._prefill_tokens, self._draft_tokens = prefill_tokens, draft_tokens
        self._spare = 0  # tokens of the memory that no admitted reply needs in this step
        self.generations: list[Generation] = []  # oldest first; append to join
        self._places: dict[Reply, object] = {}  # of the replies that the memory holds up to their last token but one

    def room(self, samples: int, reply_tokens: int) -> int:
        """Returns the longest prompt that the memory holds together with such replies."""
        left = self.memory.capacity - samples * reply_tokens
        return left if self.memory.shares_prompts else left // samples

    def reply_room(self, samples: int, prompt_tokens: int) -> int:
        return (self.memory.capacity - prompt_tokens * (1 if self.memory.shares_prompts else samples)) // samples

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Returns the generations that have new tokens, or have failed."""
        admitted = self._admit()
        self._keep_places_of(admitted)
        decoding = {generation: replies for generation, replies in admitted.items() if replies[0] in self._places}
        waiting = {generation: replies for generation, replies in admitted.items() if generation not in decoding}
        try:
            advanced = self._advance(decoding, waiting)
        except Exception as error:
            advanced = self._find_the_fault(admitted, error)
        self.generations = [generation for generation in self.generations if generation.running]
        self._keep_places_of({generation: generation.running for generation in self.generations})
        return advanced

    def _admit(self) -> Running:
        """Returns the oldest generations that fit. One that has to pause loses its place, and is prefilled again."""
        admitted: Running = {}
        free = self.memory.capacity
        for generation in self.generations:
            if replies := generation.running:
                prompts = 1 if self.memory.shares_prompts else len(replies)
                free -= prompts * len(generation.request.prompt) + sum(reply.length for reply in replies)
                free -= len(replies) * self.memory.place_tokens
                if free < 0 and admitted:
                    break
                admitted[generation], self._spare = replies, free - len(replies)
        return admitted

    def _keep_places_of(self, running: Running) -> None:
        for reply in self._places.keys() - {reply for replies in running.values() for reply in replies}:
            self.memory.release(self._places.pop(reply))

    def _advance(self, decoding: Running, waiting: Running) -> list[Generation]:
        rows, states = self._decode(decoding) if decoding else ([], [])
        prefilled: Running = {}
        if waiting:
            prefilled, first_states = self._prefill(waiting)
            pairs = [(generation, reply) for generation, replies in prefilled.items() for reply in replies]
            rows += [Row(*pair, index) for index, pair in enumerate(pairs, sum(map(len, states)))]
            states.append(first_states)
        if rows := [row for row in rows if not (row.reply.finish_reason or row.generation.error)]:
            logits = self._head(torch.cat(states) if states[1:] else states[0])
            while rows:
                rows = self._extend(rows, logits)
        return [*decoding, *prefilled]

    def _decode(self, decoding: Running) -> tuple[list[Row], list[Tensor]]:
        count = sum(map(len, decoding.values()))
        most = min(self._draft_tokens, min(self._spare, MOST_DRAFTED_ROWS - count) // count)
        rows, places, tokens = [], [], list[int]()
        for generation, replies in decoding.items():
            for reply in replies:
                rows.append(Row(generation, reply, len(tokens), draft := reply.draft(most) if most > 0 else ()))
                places += [self._places[reply]] * (1 + len(draft))
                tokens += on_adapter((reply.tokens[-1], *draft), generation.adapter)
        return rows, [self.memory.decode(places, tokens)]

    def _extend(self, rows: list[Row], logits: Tensor) -> list[Row]:
        """Samples a token for each row, as if there were no drafts. Returns the next row of each right guess."""
        draws = {}
        for row in rows:
            try:
                draws[row] = row.reply.draw()
            except Exception as error:
                row.generation.error = error
        if not draws:
            return []
        own = logits if len(draws) == len(logits) else logits[[row.at for row in draws]]
        guessed = []
        for row, choice in zip(draws, self._sample(own, list(draws.values())), strict=True):
            try:
                row.reply.extend(choice)
            except Exception as error:
                row.generation.error = error
            if row.draft[:1] == (choice.token,) and not (row.reply.finish_reason or row.generation.error):
                guessed.append(row._replace(at=row.at + 1, draft=row.draft[1:]))
            elif row.draft:
                self.memory.retreat(self._places[row.reply], len(row.draft))
        return guessed

    def _prefill(self, waiting: Running) -> tuple[Running, Tensor]:
        """Computes a chunk of each. Returns those that it took to their end, and the last state of their replies."""
        tokens = max(min(MIN_CHUNK, self._prefill_tokens), self._prefill_tokens // len(waiting))
        tokens = tokens if self.memory.takes_chunks else sys.maxsize
        done: Running = {}
        chunks: list[Path] = []
        for generation, replies in waiting.items():
            if generation.cached_tokens is None:
                generation.cached_tokens = self.memory.known(on_adapter(generation.request.prompt, generation.adapter))
            paths = list(dict.fromkeys(on_adapter(reply.path, generation.adapter) for reply in replies))
            cut = [path[: self.memory.known(path) + max(1, tokens // len(paths))] for path in paths]
            if cut == paths:
                done[generation] = replies
            else:
                chunks += cut
        whole = [on_adapter(reply.path, g.adapter) for g, replies in done.items() for reply in replies]
        states = self.memory.prefill(whole + chunks)
        for generation, replies in done.items():
            prompt = on_adapter(generation.request.prompt, generation.adapter)
            places = self.memory.follow(prompt, [on_adapter(tuple(r.tokens), generation.adapter) for r in replies])
            self._places.update(zip(replies, places, strict=True))
            if not generation.has_begun:
                generation.begin(self._scored(generation.request, prompt) if generation.scores_prompt else [])
        return done, states[: len(whole)]

    def _scored(self, request: ChatRequest, path: Path) -> list[Choice]:
        """Returns the log-probability of each token of the prompt after its first."""
        states, choices = self.memory.states(path)[:-1], list[Choice]()
        for start in range(0, len(states), ECHO_ROWS):
            draws = [Draw.of_known(token, request.logprobs) for token in request.prompt[1:][start : start + ECHO_ROWS]]
            choices += self._sample(self._head(states[start : start + ECHO_ROWS]), draws)
        if any(choice.token == NOT_FINITE for choice in choices):
            raise FloatingPointError("The model's logits are not finite.")
        return choices

    def _find_the_fault(self, admitted: Running, error: Exception) -> list[Generation]:
        """Runs each generation alone after a failed pass, which may have left tokens in the memory that were never
        computed.
        """
        self._forget()
        if len(admitted) == 1:
            [generation] = admitted
            generation.error = error
            return [generation]
        advanced = []
        for generation in admitted:
            try:
                while generation.running and not self._advance({}, {generation: generation.running}):
                    pass
            except Exception as own_error:
                self._forget()
                generation.error = own_error
            advanced.append(generation)
        return advanced

    def _forget(self) -> None:
        self.memory.clear()
        self._places.clear()
