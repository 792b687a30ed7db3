"""Gated DeltaNet layers over a prefix tree. They ignore masks, so their state is handed on at each branch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from modeling.private.transformers_api import delta_rule

MOST_RUNS = 32  # in one call of the delta rule, which holds a matrix for each

# All that the layers know after one token. By layer: the last inputs of its convolution, and its matrix.
State = dict[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Runs:
    """Holds stretches of tokens without a branch, of about one length, none of which continues another."""

    tokens: np.ndarray  # [runs, length]; the padding repeats a run's last token
    is_token: np.ndarray  # [runs, length]


class Recurrence:
    """Says, for one pass, which token each token follows."""

    def __init__(
        self, parents: np.ndarray, starts: Sequence[State] = ({},), kept: Mapping[int, State] | None = None
    ) -> None:
        """A parent is an earlier token of the pass, or -1 - n for the state `starts[n]`. An empty state is the root's.

        The layers fill each state in `kept` with what they know after its token.
        """
        self._parents, self._starts, self._kept = parents, starts, kept or {}
        self._groups = list(_group_runs(parents, list(self._kept)))
        self._padded = np.concatenate([runs.tokens.ravel() for runs in self._groups])
        self._is_token = np.concatenate([runs.is_token.ravel() for runs in self._groups])
        self._unpadded = np.flatnonzero(self._is_token)[np.argsort(self._padded[self._is_token])]
        self._continued = set(parents[[token for runs in self._groups for token in runs.tokens[:, 0]]].tolist())

    def through(self, layer: Any, hidden: Tensor) -> Tensor:
        """Returns what the layer makes of `hidden` [1, tokens, hidden]. Its linear layers see each token once."""
        mixed, gate = layer.in_proj_qkv(hidden)[0], layer.in_proj_z(hidden)
        strength = layer.in_proj_b(hidden)[0].sigmoid()
        decay = -layer.A_log.float().exp() * functional.softplus(layer.in_proj_a(hidden)[0].float() + layer.dt_bias)
        mixed, tails = self._convolve(layer, mixed)
        out, matrices = self._scan(layer, mixed, decay, strength)
        for (token, state), tail in zip(self._kept.items(), tails, strict=True):
            state[layer.layer_idx] = tail.clone(), matrices[token].clone()  # a view would keep its whole batch alive
        gated = layer.norm(out.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
        return layer.out_proj(gated.reshape(1, len(out), -1))

    def _convolve(self, layer: Any, mixed: Tensor) -> tuple[Tensor, Tensor]:
        """Mixes each token with its nearest ancestors. Also returns the last inputs at each kept token."""
        weights = layer.conv1d.weight[:, 0].T.float()  # [taps, channels], the oldest first
        depth = len(weights) - 1
        blank = mixed.new_zeros(depth, mixed.shape[1])
        inputs = torch.cat([*(state[layer.layer_idx][0] if state else blank for state in self._starts), mixed])
        stored = depth * len(self._starts)
        followed = np.where(self._parents >= 0, stored + self._parents, -depth * self._parents - 1)
        before, taps = np.concatenate([np.arange(stored) - 1, followed]), [stored + np.arange(len(mixed))]
        for _ in range(depth):
            taps.insert(0, before[taps[0]])
        rows = torch.as_tensor(np.stack(taps), device=mixed.device)
        total = weights[-1] * mixed
        for weight, tap in zip(weights[:-1], rows[:-1], strict=True):
            total = total.addcmul(weight, inputs.index_select(0, tap))
        return ACT2FN[layer.activation](total).to(mixed.dtype), inputs[rows[1:, list(self._kept)].T]

    def _scan(self, layer: Any, mixed: Tensor, decay: Tensor, strength: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns each token's output, and the matrix after each token that is continued or kept."""
        padded, is_token = (torch.as_tensor(x, device=mixed.device) for x in (self._padded, self._is_token))
        # Padding neither decays the matrix nor writes to it.
        inputs = mixed.index_select(0, padded), *(x[padded] * is_token[:, None] for x in (decay, strength))
        blank = mixed.new_zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32)
        matrices = {-1 - n: state[layer.layer_idx][1] if state else blank for n, state in enumerate(self._starts)}
        sizes, outputs = [runs.tokens.size for runs in self._groups], []
        for runs, *parts in zip(self._groups, *(x.split(sizes) for x in inputs), strict=True):
            joined, decays, strengths = (x.unflatten(0, runs.tokens.shape) for x in parts)
            q, k, v = joined.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
            q, k = (x.unflatten(-1, (-1, layer.head_k_dim)) for x in (q, k))
            first = torch.stack([matrices[parent] for parent in self._parents[runs.tokens[:, 0]].tolist()])
            out, last = delta_rule(q, k, v.unflatten(-1, (-1, layer.head_v_dim)), decays, strengths, first)
            outputs.append(out.flatten(0, 1))
            for end, matrix in zip(runs.tokens[:, -1].tolist(), last.unbind(), strict=True):
                if end in self._continued or end in self._kept:
                    matrices[end] = matrix
        return torch.cat(outputs).index_select(0, torch.as_tensor(self._unpadded, device=mixed.device)), matrices


def _group_runs(parents: np.ndarray, kept: list[int]) -> Iterator[_Runs]:
    """Cuts the tokens at each branch and each kept token. A run comes in a later group than the one it continues."""
    is_cut = np.bincount(parents[parents >= 0], minlength=len(parents)) > 1
    is_cut[kept] = True
    firsts = np.flatnonzero((parents < 0) | is_cut[parents.clip(0)])
    levels, buckets = dict[int, int](), defaultdict(list)  # the first is by a run's last token
    for first, stop in zip(firsts.tolist(), [*firsts[1:].tolist(), len(parents)], strict=True):
        levels[stop - 1] = level = levels.get(int(parents[first]), -1) + 1
        buckets[level, max(4, (stop - first - 1).bit_length())].append((first, stop))
    for _, bucket in sorted(buckets.items()):
        for start in range(0, len(bucket), MOST_RUNS):
            begins, stops = np.array(bucket[start : start + MOST_RUNS]).T[..., None]
            tokens = begins + np.arange((stops - begins).max())
            yield _Runs(np.minimum(tokens, stops - 1), tokens < stops)


def take_trees(decoder: nn.Module) -> bool:
    """Teaches each Gated DeltaNet layer of `decoder` to take a tree. Returns whether there is one."""
    layers = [module for module in decoder.modules() if type(module).__name__.endswith("GatedDeltaNet")]
    for layer in layers:
        layer.forward = _over_tree.__get__(layer)
    return bool(layers)


def _over_tree(layer: nn.Module, hidden_states: Tensor, *, recurrence: Recurrence, **_: object) -> Tensor:
    return recurrence.through(layer, hidden_states)
