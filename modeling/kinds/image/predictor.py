"""A small network that stands in for a transformer's blocks on the steps that skip them."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from modeling.kinds.image.skipping import Kept, taylor
from quant.layers import BlockCall, blocks

FILE = "predictor.safetensors"
EXTRAPOLATION = taylor(1, residual=True)


class Predictor(nn.Module):
    """Computes guess + project(blocks(fuse(guess, embedded input, ...))). Untrained, it gives the guess back.

    The guess is an extrapolation. In a predictor of format 1, which does not `extrapolate`, it is the kept state.
    """

    def __init__(self, teacher: nn.Module, count: int, extrapolates: bool = True) -> None:
        super().__init__()
        self.extrapolates, width = extrapolates, teacher.get_submodule("proj_out").in_features
        assert isinstance(width, int)
        # The blocks first see the guess, or in format 1 its sum with the input.
        shares = [1.0, 0.0, 0.0, 0.0] if extrapolates else [1.0, 1.0]
        fuse, project = nn.Linear(len(shares) * width, width), nn.Linear(width, width)
        fuse.weight.data = torch.cat([share * torch.eye(width, device=fuse.weight.device) for share in shares], 1)
        self.fusion = nn.ModuleDict({"fuse": fuse, "project": project})
        for zeroed in (fuse.bias, project.weight, project.bias):
            nn.init.zeros_(zeroed)
        self.blocks = nn.ModuleList(map(copy.deepcopy, list(blocks(teacher).values())[-count:]))

    @classmethod
    def stored(cls, teacher: nn.Module, tensors: Mapping[str, Tensor]) -> "Predictor":
        count = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
        outputs, inputs = tensors["fusion.fuse.weight"].shape
        predictor = cls(teacher, count, extrapolates=inputs > 2 * outputs)
        predictor.load_state_dict(tensors, assign=True)
        return predictor

    def features(self, call: BlockCall, kept: Sequence[Kept], step: int) -> Tensor:
        """Returns all that it reads of a sampling run, side by side. The guess comes first."""
        last = kept[-1]
        if not self.extrapolates:
            return torch.cat([last.after, call.hidden], -1)
        guess = EXTRAPOLATION(call, kept, step)
        return torch.cat([guess, call.hidden, guess - last.after, call.hidden - last.before], -1)

    def correct(self, call: BlockCall, features: Tensor) -> Tensor:
        hidden = call.on(self.fusion["fuse"](features)).through(self.blocks).hidden
        return features[..., : hidden.shape[-1]] + self.fusion["project"](hidden)

    def forward(self, call: BlockCall, kept: Sequence[Kept], step: int) -> Tensor:
        return self.correct(call, self.features(call, kept, step))
