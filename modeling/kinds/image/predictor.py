"""Ways to skip a transformer's blocks on a sampling step. Its own input and output layers always run."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from quant.layers import BlockCall, blocks

FILE = "predictor.safetensors"

# (the call, the last hidden states of the full steps so far, the share of the way to the next one) -> a hidden state
Shortcut = Callable[[BlockCall, Sequence[Tensor], float], Tensor]


@contextmanager
def in_place_of_blocks(transformer: nn.Module, compute: Callable[[BlockCall], Tensor]) -> Iterator[None]:
    """Makes `transformer` call `compute` once where it would call its blocks in turn."""

    def stand_in(hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        call = BlockCall(hidden_states, args, kwargs)
        return call.answer(compute(call))

    name = next(name for name, child in transformer.named_children() if isinstance(child, nn.ModuleList))
    vars(transformer)[name] = [stand_in]  # found before the registered modules, which stay as they are
    try:
        yield
    finally:
        del vars(transformer)[name]


class Predictor(nn.Module):
    """Computes kept + project(blocks(fuse(kept, embedded input))). Untrained, it gives the kept state back."""

    def __init__(self, teacher: nn.Module, count: int) -> None:
        super().__init__()
        width = teacher.get_submodule("proj_out").in_features
        fuse, project = nn.Linear(2 * width, width), nn.Linear(width, width)  # type: ignore[arg-type, operator]
        fuse.weight.data = torch.eye(fuse.out_features).repeat(1, 2)  # the blocks first see the sum of the two
        for zeroed in (fuse.bias, project.weight, project.bias):
            nn.init.zeros_(zeroed)
        self.fusion = nn.ModuleDict({"fuse": fuse, "project": project})
        self.blocks = nn.ModuleList(map(copy.deepcopy, list(blocks(teacher).values())[-count:]))

    def forward(self, call: BlockCall, kept: Sequence[Tensor], progress: float = 0) -> Tensor:
        fused = self.fusion["fuse"](torch.cat([kept[-1], call.hidden], -1))
        return kept[-1] + self.fusion["project"](call.on(fused).through(self.blocks).hidden)


def reuse(call: BlockCall, kept: Sequence[Tensor], progress: float) -> Tensor:
    return kept[-1]


def taylor(call: BlockCall, kept: Sequence[Tensor], progress: float) -> Tensor:
    """Extrapolates along the line through the last two full steps."""
    return kept[-1] + progress * (kept[-1] - kept[0])


class Skipping:
    """Holds the state of one sampling run. With guidance, a step calls the transformer more than once."""

    def __init__(self, transformer: nn.Module, full_every: int, shortcut: Shortcut) -> None:
        self._blocks, self._full_every, self._shortcut = list(blocks(transformer).values()), full_every, shortcut
        self._kept: dict[int, list[Tensor]] = {}  # for each call of a step
        self.step = self._calls = 0

    def __call__(self, call: BlockCall) -> Tensor:
        kept, self._calls = self._kept.setdefault(self._calls, []), self._calls + 1
        if since := self.step % self._full_every:
            return self._shortcut(call, kept, since / self._full_every)
        kept[:] = *kept[-1:], call.through(self._blocks).hidden
        return kept[-1]

    def end_step(self, *_: object) -> dict[str, Tensor]:
        self.step, self._calls = self.step + 1, 0
        return {}
