"""Continuous batching: each step gives every running reply one more token, and new prompts one more chunk."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modeling.backends.sampling import Choice, Draw
from modeling.kinds.chat.memory import Memory
from modeling.kinds.chat.reply import Reply
from modeling.kinds.chat.request import ChatRequest
from modeling.tree.packing import Path

MIN_CHUNK = 32  # tokens that a prompt advances by, however many others there are

Choose = Callable[[Tensor, Sequence[Draw]], list[Choice]]  # from final states to next tokens


@dataclass(eq=False)
class Generation:
    request: ChatRequest
    replies: list[Reply]
    error: Exception | None = None
    cancelled: bool = False  # any thread may set it
    cached_tokens: int | None = None  # of its prompt, as its first step found them

    @property
    def running(self) -> list[Reply]:
        return [] if self.error or self.cancelled else [reply for reply in self.replies if not reply.finish_reason]


Running = dict[Generation, list[Reply]]  # as they stood at the start of a step


class Engine:
    def __init__(self, memory: Memory, choose: Choose, prefill_tokens: int) -> None:
        self.memory, self._choose, self._prefill_tokens = memory, choose, prefill_tokens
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
                if free < 0 and admitted:
                    break
                admitted[generation] = replies
        return admitted

    def _keep_places_of(self, running: Running) -> None:
        for reply in self._places.keys() - {reply for replies in running.values() for reply in replies}:
            self.memory.release(self._places.pop(reply))

    def _advance(self, decoding: Running, waiting: Running) -> list[Generation]:
        states = []
        if replies := [reply for replies in decoding.values() for reply in replies]:
            states.append(self.memory.decode([self._places[r] for r in replies], [r.tokens[-1] for r in replies]))
        prefilled: Running = {}
        if waiting:
            prefilled, first_states = self._prefill(waiting)
            states.append(first_states)
        rows = [(generation, reply) for generation, replies in (decoding | prefilled).items() for reply in replies]
        if not rows:
            return []
        choices = self._choose(torch.cat(states) if states[1:] else states[0], [reply.draw() for _, reply in rows])
        for (generation, reply), choice in zip(rows, choices, strict=True):
            try:
                reply.extend(choice)
            except Exception as error:
                generation.error = error
        return [*decoding, *prefilled]

    def _prefill(self, waiting: Running) -> tuple[Running, Tensor]:
        """Computes a chunk of each. Returns those that it took to their end, and the last state of their replies."""
        tokens = max(min(MIN_CHUNK, self._prefill_tokens), self._prefill_tokens // len(waiting))
        tokens = tokens if self.memory.takes_chunks else sys.maxsize
        done: Running = {}
        chunks: list[Path] = []
        for generation, replies in waiting.items():
            if generation.cached_tokens is None:
                generation.cached_tokens = self.memory.known(generation.request.prompt)
            paths = list(dict.fromkeys(reply.path for reply in replies))
            cut = [path[: self.memory.known(path) + max(1, tokens // len(paths))] for path in paths]
            if cut == paths:
                done[generation] = replies
            else:
                chunks += cut
        whole = [reply.path for replies in done.values() for reply in replies]
        states = self.memory.prefill(whole + chunks)
        for generation, replies in done.items():
            places = self.memory.follow(generation.request.prompt, [tuple(reply.tokens) for reply in replies])
            self._places.update(zip(replies, places, strict=True))
        return done, states[: len(whole)]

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
        for generation, replies in admitted.items():
            try:
                while not self._advance({}, {generation: replies}):
                    pass
            except Exception as own_error:
                self._forget()
                generation.error = own_error
            advanced.append(generation)
        return advanced

    def _forget(self) -> None:
        self.memory.clear()
        self._places.clear()
