"""The supervisor's decisions, with no thread, sleep or cluster."""

from dataclasses import replace

from conf.schema import WatchSettings
from registry.submission import Status
from serve.policy import duties
from serve.policy.decisions import FinishPipeline, Flag, TearDown
from tests.support.submissions import checked, submission

WATCH = WatchSettings(period_s=100, retention_s=50)


def next_checked(submissions, now, rest_until=0, watch=WATCH):
    return [decision.submission for decision in duties.next_check(submissions, watch, rest_until, now)]


def test_a_command_gets_a_moment_to_take_up_its_own_pipeline():
    by_command, over_http = submission("a"), submission("b", confined=True)
    assert duties.unclaimed_pipelines([by_command, over_http], now=1) == [FinishPipeline(over_http)]
    assert len(duties.unclaimed_pipelines([by_command, over_http], now=6)) == 2


def test_checks_wait_for_their_period_and_their_rest_and_a_suspect_goes_first():
    old, recent, suspect = submission("a"), submission("b", checked_at=50), submission("c", checked_at=10, strikes=1)
    assert next_checked([recent, old], 120) == [old]
    assert next_checked([old, recent], 120, rest_until=121) == []
    assert next_checked([old, suspect], 120, rest_until=121) == [suspect]
    assert next_checked([replace(suspect, flags={"checks": "Spared."})], 120, rest_until=121) == []
    assert next_checked([suspect], 1e9, watch=WatchSettings(period_s=None)) == []
    assert duties.end_of_rest(100, 110, WatchSettings(duty=0.2)) == 150


def test_a_second_strike_needs_a_window_apart_from_the_first():
    suspect, often = submission("a", strikes=1, figures=checked("fail", 0, 15)), WatchSettings(period_s=1)
    assert [next_checked([suspect], now, watch=often) for now in (16, 29, 30)] == [[], [], [suspect]]


def test_a_canary_without_traffic_is_checked_after_each_step_whatever_the_schedule():
    canary, never = submission("a", "rollout.step_s=60", ramp=0.25), WatchSettings(period_s=None)
    assert [next_checked([canary], now, 1e9, never) for now in (59, 63)] == [[], [canary]]
    assert next_checked([replace(canary, is_paused=True)], 63, 0, never) == []
    assert next_checked([replace(canary, figures=checked("pass", 10, 25))], 63, 0, never) == []


def test_votes_only_remove_one_of_two_deployed_submissions():
    liked, disliked, tallies = submission("a"), submission("b"), [{("a", "b"): 90, ("b", "a"): 10}]
    [decision] = duties.count_votes([liked, disliked], tallies, WATCH)
    assert (decision.submission, decision.figures["ratings"][0]["id"]) == (disliked, "a")
    assert duties.count_votes([disliked], tallies, WATCH) == []


def test_an_inactive_submission_expires_and_a_dry_run_only_flags_it():
    def decided(watch, now):
        return [type(decision) for decision in duties.expire([submission("a", status=Status.INACTIVE)], watch, now)]

    assert (decided(WATCH, 50), decided(WATCH, 51)) == ([], [TearDown])
    assert (decided(replace(WATCH, dry_run=True), 51), decided(replace(WATCH, retention_s=None), 1e9)) == (
        [Flag],
        [],
    )
