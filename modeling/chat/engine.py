"""Continuous batching: each step gives every running reply one more token, and new prompts one more chunk."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from modeling.chat.memory import Memory
from modeling.chat.reply import Reply
from modeling.chat.request import ChatRequest
from modeling.tree import Path

MIN_CHUNK = 32  # tokens that a prompt advances by, however many others there are


@dataclass(eq=False)
class Generation:
    request: ChatRequest
    replies: list[Reply]
    error: Exception | None = None
    cancelled: bool = False  # any thread may set it

    @property
    def running(self) -> list[Reply]:
        return [] if self.error or self.cancelled else [reply for reply in self.replies if not reply.finish_reason]


@dataclass(frozen=True)
class Work:
    generation: Generation
    paths: list[Path]
    is_whole: bool  # the paths are those of its running replies, and not a chunk of them


class Engine:
    def __init__(self, memory: Memory, head: Callable[[Tensor], Tensor], prefill_tokens: int) -> None:
        self.memory, self._head, self._prefill_tokens = memory, head, prefill_tokens
        self.generations: list[Generation] = []  # oldest first; append to join
        self._warm: set[Generation] = set()  # whose paths the last step left in the memory

    def room(self, samples: int, reply_tokens: int) -> int:
        """The longest prompt that the memory holds together with such replies."""
        left = self.memory.capacity - samples * reply_tokens
        return left if self.memory.shares_prompts else left // samples

    def reply_room(self, samples: int, prompt_tokens: int) -> int:
        return (self.memory.capacity - prompt_tokens * (1 if self.memory.shares_prompts else samples)) // samples

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Returns the generations that have new tokens, or have failed."""
        batch = self._plan()
        self._warm = set()
        advanced = self._advance(batch) if batch else []
        self.generations = [generation for generation in self.generations if generation.running]
        self._warm.intersection_update(self.generations)
        return advanced

    def _plan(self) -> list[Work]:
        """The oldest that fit run. One that has to pause loses its place in the memory, and is prefilled again."""
        admitted: dict[Generation, list[Path]] = {}
        free = self.memory.capacity
        for generation in self.generations:
            if paths := [reply.path for reply in generation.running]:
                shared = (len(paths) - 1) * len(generation.request.prompt) * self.memory.shares_prompts
                if (free := free - sum(map(len, paths)) + shared) < 0 and admitted:
                    break
                admitted[generation] = paths
        cold = len(admitted.keys() - self._warm)
        chunk = max(min(MIN_CHUNK, self._prefill_tokens), self._prefill_tokens // max(1, cold))
        return [
            Work(generation, paths, True) if generation in self._warm else self._chunk(generation, paths, chunk)
            for generation, paths in admitted.items()
        ]

    def _chunk(self, generation: Generation, paths: list[Path], tokens: int) -> Work:
        distinct = dict.fromkeys(paths)
        cut = [path[: self.memory.known(path) + max(1, tokens // len(distinct))] for path in distinct]
        return Work(generation, paths, True) if cut == list(distinct) else Work(generation, cut, False)

    def _advance(self, batch: list[Work]) -> list[Generation]:
        batch = sorted(batch, key=lambda work: not work.is_whole)
        whole = [work for work in batch if work.is_whole]
        try:
            states = self.memory.last_states([path for work in batch for path in work.paths])
            logits = iter(self._head(states[: sum(len(work.paths) for work in whole)]).cpu().numpy())
        except Exception as error:
            if batch[1:]:  # find out whose fault it was
                return [generation for work in batch for generation in self._advance([work])]
            batch[0].generation.error = error
            return [batch[0].generation]
        for work in whole:
            rows = [next(logits) for _ in work.paths]
            try:
                for reply, row in zip(work.generation.running, rows, strict=False):  # none, if it was just cancelled
                    reply.extend(row)
            except Exception as error:
                work.generation.error = error
            self._warm.add(work.generation)
        return [work.generation for work in whole]
