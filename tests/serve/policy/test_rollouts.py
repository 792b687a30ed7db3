from dataclasses import replace

import pytest

from registry.submission import Status
from serve.policy import rollouts
from serve.policy.decisions import Flag, Remove, Replace, SetWeight
from serve.policy.health import Attempt, Fate
from serve.policy.routing import incumbents
from tests.support.submissions import checked, submission

OLD = submission("old")
NEW = submission("new", "rollout.step_s=60", "rollout.replace=true", changed_at=100, ramped_at=100, ramp=0.25)


def traffic(count=30, seconds=0.05, fate=Fate.ANSWERED, every_s=1):
    return [Attempt(100 + index * every_s, fate, seconds) for index in range(count)]


def decided(attempts, canary=NEW, theirs=None, live=("old", "new"), now=160):
    return rollouts.advance(canary, attempts, OLD, traffic() if theirs is None else theirs, live, now)


def test_a_step_needs_its_time_and_good_answers_or_a_passed_check():
    assert decided(traffic()) == [SetWeight(NEW, 0.5)]
    assert decided(traffic(), last := replace(NEW, ramp=0.5)) == [Replace(last)]
    assert decided([], passed := replace(NEW, figures=checked("pass", 120, 135))) == [SetWeight(passed, 0.5)]
    assert decided([], replace(NEW, figures=checked("pass", 80, 99)), now=1e6) == []
    assert decided(traffic(), now=159) == decided(traffic(19)) == decided(traffic(fate=Fate.REFUSED)) == []
    assert decided(traffic(26) + traffic(4, seconds=3)) == []  # too slow to be good, too few to roll back


@pytest.mark.parametrize("change", [{"is_paused": True}, {"strikes": 1}, {"id": "not live"}])
def test_a_paused_suspect_or_silent_canary_gets_no_more_traffic(change):
    assert decided(traffic(), replace(NEW, **change)) == []


@pytest.mark.parametrize("fate", [Fate.FAILED, Fate.LOST, Fate.STUCK, Fate.TIMED_OUT])
def test_every_kind_of_unanswered_request_counts(fate):
    [decision] = decided(traffic(4, fate=fate, every_s=10))
    assert (type(decision), "Rolled back: live failures" in decision.reason) == (Remove, True)


def test_requests_that_one_crash_lost_are_one_failure():
    assert decided(traffic(10, fate=Fate.LOST, every_s=0.01), now=110) == []


def test_slowness_rolls_back_only_where_it_is_the_canarys_own():
    slow = traffic(seconds=9)
    [decision] = decided(slow)
    assert (type(decision), "Rolled back: the live p95" in decision.reason) == (Remove, True)
    in_a_spike = traffic(60, seconds=9, every_s=0.01)
    for unclear in (
        decided(in_a_spike),
        decided(slow, theirs=slow),
        decided(slow, theirs=[]),
        decided(slow, live=["new"]),
    ):
        assert [type(decision) for decision in unclear] == [Flag]
    assert Remove not in map(type, decided(slow, replace(NEW, kind="chat")))  # a reply is as long as its caller likes


def test_one_that_was_deployed_while_another_was_pending_is_its_incumbent_unless_it_is_its_twin():
    first = submission("a", created_at=0, changed_at=50)
    second = submission("b", status=Status.PENDING, created_at=10, changed_at=10)
    twin = replace(second, model=first.model, precision="fp4")
    assert (incumbents(second, [first]), incumbents(twin, [first])) == ([first], [])
    assert incumbents(replace(twin, created_at=60, changed_at=60), [first]) == [first]


def test_a_rollback_stops_both_precisions_and_never_goes_forward():
    def ids(*named, once=("old", "older", "new")):
        return [[s.id for s in side] for side in rollouts.rollback(named, once)]

    new, retired = replace(NEW, created_at=90), replace(OLD, status=Status.INACTIVE, changed_at=200, created_at=5)
    twin, older = replace(new, id="fp4", precision="fp4"), replace(retired, id="older", model="older", changed_at=9)
    assert ids(OLD, new, twin) == [["new", "fp4"], ["old"]]
    assert ids(replace(twin, created_at=5, changed_at=50), new) == [["new"], ["fp4"]]
    assert ids(replace(older, reason="Replaced by new."), retired, new) == [["new"], ["older"]]
    assert ids(older, retired, new) == [["new"], ["old"]]
    assert ids(retired, new, once=()) == [["new"], []]  # it never passed its gates
    assert ids(replace(OLD, changed_at=300), replace(new, status=Status.INACTIVE)) == [["old"], []]
