"""Qwen3.5's state across branches and in the cache, against its plain pass."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.schema import EngineSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.network.backbone import Backbone
from modeling.tree.packing import pack, tree_size
from modeling.tree.snapshots import RecurrentCache
from tests.support import tiny

PIECES = [tuple(np.random.default_rng(n).integers(2, 200, n).tolist()) for n in (1, 2, 17, 20, 70)]
paths = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map(lambda pieces: sum(pieces, ()))


def decoder():
    model = tiny.model("qwen3_5_text").get_decoder()
    model.layers[0].linear_attn.A_log.data.fill_(-4)  # or the state would forget within a few tokens
    return model


@pytest.fixture(scope="module")
def pair():
    plain = decoder()
    return Backbone(decoder(), CpuBackend()), lambda path: plain(torch.tensor([path])).last_hidden_state[0]


def test_a_deep_tree_gives_the_plain_gradients_and_each_token_is_computed_once():
    ours, plain, seen = decoder(), decoder(), []
    forest = [PIECES[4] + a + b + c for a in PIECES for b in PIECES[:3] for c in PIECES[:3]]
    ours.layers[0].linear_attn.in_proj_qkv.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    hidden = Backbone(ours, CpuBackend())(forest)
    found = hidden.states[[row[-1] for row in hidden.rows]]
    expected = torch.stack([plain(torch.tensor([path])).last_hidden_state[0, -1] for path in forest])
    assert (seen, tiny.relative_error(found, expected) < 1e-5) == ([tree_size(forest)], True)
    ((found + expected) * torch.randn_like(found)).sum().backward()
    for (name, one), other in zip(ours.named_parameters(), plain.parameters(), strict=True):
        assert tiny.relative_error(one.grad, other.grad) < 1e-3, name


@settings(max_examples=15)
@given(
    st.lists(st.lists(paths, min_size=1, max_size=3), min_size=3, max_size=6),
    st.sampled_from([1, 4, 99]),
    st.booleans(),
)
@torch.no_grad()
def test_whatever_the_cache_holds_or_has_dropped_changes_nothing(pair, batches, states, generates):
    (backbone, plain), size = pair, 2 * 900 * pair[0].token_bytes
    cache = RecurrentCache(size, backbone.token_bytes, size // 2 // states, generates)
    inference = backbone.inference(EngineSettings(activations="fp32"), cache)
    for batch in batches:
        found = inference.prefill(tree := pack(batch))
        for path, row in zip(batch, tree.rows, strict=True):
            assert tiny.relative_error(found[row], plain(path)) < 1e-4
        if generates:
            cursors = [cursor for path in batch for cursor in cache.follow(path, [()])]
            inference.decode(cursors, [7] * len(batch))
            for path, state in zip(batch, inference.decode(cursors, [9] * len(batch)), strict=True):
                assert tiny.relative_error(state, plain((*path, 7, 9))[-1]) < 1e-4
            for cursor in cursors:
                cache.release(cursor)
        assert len(cache._states) <= states + 3 * len(batch) * generates


@torch.no_grad()
def test_a_later_question_goes_on_from_the_state_of_an_earlier_one_within_the_caches_size():
    backbone, state = Backbone(decoder(), CpuBackend()), PIECES[4]
    backbone.accelerate(EngineSettings(prefix_cache_mb=1))
    backbone([state + PIECES[2], state + PIECES[3]])
    before = backbone.tokens_computed
    assert backbone.cache.known(state + PIECES[1]) == len(state)
    backbone([state + PIECES[1], state + PIECES[3]])
    assert backbone.tokens_computed - before == len(PIECES[1])
    for first in range(200, 360):
        backbone([(first, *PIECES[3], 1), (first, *PIECES[3], 2)])
    assert 0.6 * 2**20 < backbone.cache.nbytes <= 2**20
