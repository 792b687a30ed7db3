import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conf.schema import EngineSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.families.table import FAMILIES
from modeling.network.backbone import Backbone
from modeling.tree.attention import TiledAttention
from modeling.tree.batch import Batch
from modeling.tree.cache import PrefixCache
from modeling.tree.packing import pack, tree_size
from tests.support import tiny

CPU = CpuBackend()
forests = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple), min_size=1, max_size=9)


def branching_paths(seed=0):
    """Several tiles deep, with a repeated path, a path that another continues, and a second root."""
    random = np.random.default_rng(seed)
    draw = lambda count: tuple(random.integers(2, 200, count).tolist())  # noqa: E731
    state = draw(150)
    question = state + draw(9)
    return [question + draw(4), state + draw(70), question, question + draw(1), draw(3), question, state[:7] + draw(5)]


@given(forests)
def test_each_distinct_prefix_is_one_token_that_sees_exactly_its_path(paths):
    tree = pack(paths)
    assert len(tree) == tree_size(paths) == len({path[:n] for path in paths for n in range(1, len(path) + 1)})
    for path, row in zip(paths, tree.rows, strict=True):
        assert tuple(tree.tokens[row]) == path
        assert list(tree.positions[row]) == list(range(len(path)))
        for depth, token in enumerate(row):
            assert [j for j in range(len(tree)) if j <= token < tree.ends[j]] == list(row[: depth + 1])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_tree_gives_the_plain_forward_and_backward(family):
    plain, packed, paths = tiny.model(family), tiny.model(family), branching_paths()
    backbone = Backbone(packed.get_decoder(), CPU)
    assert backbone.shares_prefixes == (family in FAMILIES)
    hidden = backbone(paths)
    found = torch.cat([hidden.states[row] for row in hidden.rows])
    expected = torch.cat([plain.get_decoder()(torch.tensor([path])).last_hidden_state[0] for path in paths])
    assert tiny.relative_error(found, expected) < 1e-5

    weights = torch.randn_like(found)
    ((found + expected) * weights).sum().backward()
    gradients = [torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (packed, plain)]
    assert tiny.relative_error(*gradients) < 1e-4


def test_every_family_that_takes_trees_is_tested():
    assert {name for name, family in FAMILIES.items() if family.trees} < set(tiny.FAMILIES)


def test_attention_cost_follows_the_tree_and_not_the_square_of_the_batch():
    def pairs(rows):
        tree = pack([(row, *range(40)) for row in range(rows)])
        attention = TiledAttention(Batch.of(tree), CPU.device)
        return sum(q * k for q, k in zip(attention._queries, attention._keys, strict=True))

    assert pairs(1000) < 11 * pairs(100)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_cached_prefixes_are_not_computed_again_and_change_nothing(family):
    fresh, cached = (Backbone(tiny.model(family).get_decoder(), CPU) for _ in range(2))
    cached.accelerate(EngineSettings(prefix_cache_mb=1))
    for seed in (0, 1, 0, 2, 3, 4, 5, 6, 0):  # more than the cache holds
        paths = branching_paths(seed)
        with torch.no_grad():
            cached(paths[:2])
            before = cached.tokens_computed
            torch.testing.assert_close(cached(paths).states, fresh(paths).states, atol=1e-4, rtol=1e-4)
        assert cached.tokens_computed - before <= tree_size(paths) - tree_size(paths[:2])
        assert 0 < cached.cache.nbytes <= 1 << 20


def test_a_failed_pass_leaves_no_unfilled_slot_in_the_cache():
    backbone = Backbone(tiny.model().get_decoder(), CPU)
    backbone.accelerate(EngineSettings())
    with torch.no_grad():
        with pytest.raises(IndexError):
            backbone([(5, 6, 7), (5, 10**6)])
        expected = tiny.model().get_decoder()(torch.tensor([[5, 6, 7]])).last_hidden_state[0]
        torch.testing.assert_close(backbone([(5, 6, 7)]).states, expected)


@given(st.lists(forests, min_size=2, max_size=8), st.integers(8, 40))
def test_a_slot_always_holds_the_prefix_that_it_is_found_under(batches, capacity):
    cache, contents = PrefixCache(capacity, 1), {}
    for tree in (tree for tree in map(pack, batches) if len(tree) <= capacity):
        slots, fresh = cache.claim(tree)
        prefixes = [tuple(tree.tokens[tree.rows[o][: p + 1]]) for o, p in zip(tree.owners, tree.positions, strict=True)]
        contents |= {slots[token]: prefixes[token] for token in fresh}
        assert [contents[slot] for slot in slots] == prefixes
        assert slots.max() < capacity


@given(st.lists(forests, min_size=2, max_size=8))
def test_a_running_reply_keeps_its_slots_whatever_else_passes_through_the_cache(batches):
    cache = PrefixCache(70, 1)
    cache.claim(pack([path := (0, 1, 2)]))
    [cursor] = cache.follow(path, [()])
    slots = cache.find(path)
    for token, paths in enumerate(batches):
        cache.claim(pack([(9 + token, *other) for other in paths[:8]]))
        slots.append(cache.extend(cursor, token))
        path = (*path, token)
        assert cache.find(path) == slots
    cache.release(cursor)
    cache.claim(pack([tuple(range(100, 170))]))
    assert cache.find(path) == []
