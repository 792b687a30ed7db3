"""A small network that stands in for a transformer's blocks on the steps that skip them."""

import copy
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from modeling.kinds.image.folder import Sampling
from modeling.kinds.image.skipping import KEPT_STEPS, Kept, taylor
from quant.layers import BlockCall, blocks

FILE = "predictor.safetensors"
EXTRAPOLATION = taylor(2)
FEATURES = 2 * KEPT_STEPS + 1
BLOCKS_EVERY = 3  # skipped steps. One correction can make up for the steps before it, at a part of the cost.
PACE = 4.0  # of the shares against the other weights: they are few, and have far to go


class Predictor(nn.Module):
    """Computes guess + project(blocks(fuse(guess, embedded input))). Untrained, it only extrapolates.

    The guess is an extrapolation, plus learned shares of how the blocks' inputs and outputs have moved so far. Each
    of the `steps` has its own shares. A predictor of format 1 has no `steps`, and its guess is the kept state.
    """

    def __init__(self, teacher: nn.Module, count: int, steps: int | None) -> None:
        super().__init__()
        self.extrapolates, width = steps is not None, teacher.get_submodule("proj_out").in_features
        assert isinstance(width, int)
        fuse, project = nn.Linear(2 * width, width), nn.Linear(width, width)
        fuse.weight.data = torch.eye(width).repeat(1, 2)  # the blocks first see the sum of the two
        for zeroed in (fuse.bias, project.weight, project.bias):
            nn.init.zeros_(zeroed)
        self.fusion = nn.ModuleDict({"fuse": fuse, "project": project})
        self.blocks = nn.ModuleList(map(copy.deepcopy, list(blocks(teacher).values())[-count:]))
        self._guess_only: set[int] = set()
        if steps:
            self.fusion["shares"] = nn.Embedding.from_pretrained(torch.zeros(steps, FEATURES))

    @classmethod
    def stored(cls, teacher: nn.Module, tensors: Mapping[str, Tensor], sampling: Sampling) -> "Predictor":
        count = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
        shares = tensors.get("fusion.shares.weight")
        predictor = cls(teacher, count, None if shares is None else len(shares))
        predictor.load_state_dict(tensors, assign=True)
        predictor.follow(sampling)
        return predictor

    def follow(self, sampling: Sampling) -> None:
        """Makes the blocks run on the step before each full one, on the last, and now and then in a long gap."""
        ends = [*sampling.schedule, sampling.steps]
        gaps = {step: min(end for end in ends if end >= step) - step for step in range(sampling.steps)}
        self._guess_only = {step for step, gap in gaps.items() if self.extrapolates and gap % BLOCKS_EVERY != 1}

    def runs_blocks(self, step: int) -> bool:
        return step not in self._guess_only

    def features(self, call: BlockCall, kept: Sequence[Kept], step: int) -> Tensor:
        """Returns all that it reads of a sampling run: [pictures, features, tokens, width]."""
        if not self.extrapolates:
            return torch.stack([kept[-1].after, call.hidden], 1)
        known = [*[kept[0]] * (KEPT_STEPS - len(kept)), *kept]
        histories = [point.after for point in known], [*(point.before for point in known), call.hidden]
        moves = (later - earlier for history in histories for earlier, later in itertools.pairwise(history))
        return torch.stack([EXTRAPOLATION(call, kept, step), call.hidden, *moves], 1)

    def correct(self, call: BlockCall, features: Tensor, steps: Sequence[int]) -> Tensor:
        """`steps` has the step of each picture, or one for all. Either all of them run the blocks, or none."""
        guess = features[:, 0]
        if self.extrapolates:
            shares = PACE * self.fusion["shares"](torch.tensor(steps, device=guess.device)).to(features.dtype)
            guess = guess + (shares[:, None] @ features.flatten(2)).view_as(guess)
        if not self.runs_blocks(steps[0]):
            return guess
        fused = self.fusion["fuse"](torch.cat([guess, call.hidden], -1))
        return guess + self.fusion["project"](call.on(fused).through(self.blocks).hidden)

    def forward(self, call: BlockCall, kept: Sequence[Kept], step: int) -> Tensor:
        return self.correct(call, self.features(call, kept, step), [step])
