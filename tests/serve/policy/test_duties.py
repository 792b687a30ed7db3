"""The supervisor's decisions, with no thread, sleep or cluster."""

from dataclasses import replace

from conf.load import load
from conf.schema import WatchSettings
from load_tests.report import Sample
from registry.store import stored_form
from registry.submission import Status, Submission
from serve.policy import duties
from serve.policy.duties import Deactivate, FinishPipeline, SetWeight, StartReplicas, StopReplicas, StressCheck

WATCH = WatchSettings(period_s=100, retention_s=50)


def submission(id, *overrides, **changes):
    fields = {"name": "m", "precision": "bf16", "kind": "decision", "status": Status.DEPLOYED, "reason": ""}
    fields |= {"flag": None, "model": "", "confined": False, "artifact_hash": "", "figures": {}, "ramp": 1.0}
    fields |= {"strikes": 0, "attempts": 1, "created_at": 0, "changed_at": 0, "checked_at": 0}
    return Submission(id, stored_settings=stored_form(load(None, overrides)), **fields | changes)


def test_a_command_gets_a_moment_to_take_up_its_own_pipeline():
    by_command, over_http = submission("a"), submission("b", confined=True)
    assert duties.unclaimed_pipelines([by_command, over_http], now=1) == [FinishPipeline(over_http)]
    assert len(duties.unclaimed_pipelines([by_command, over_http], now=6)) == 2


def test_checks_wait_for_their_period_and_their_rest_and_a_suspect_goes_first():
    old, recent, suspect = submission("a"), submission("b", checked_at=50), submission("c", checked_at=10, strikes=1)
    assert duties.due_for_check([old, recent], WATCH, rest_until=0, now=120) == [old]
    assert duties.due_for_check([old, recent], WATCH, rest_until=121, now=120) == []
    assert duties.due_for_check([old, suspect], WATCH, rest_until=121, now=120) == [suspect]
    assert duties.due_for_check([replace(suspect, flag="spared")], WATCH, rest_until=121, now=120) == []
    assert duties.due_for_check([suspect], WatchSettings(period_s=None), rest_until=0, now=1e9) == []
    assert duties.next_check([recent, suspect, old], {"b": "RUNNING", "c": "RUNNING"}) == [StressCheck(suspect)]
    assert duties.end_of_rest(100, 110, WatchSettings(duty=0.2)) == 150


def test_a_replacement_doubles_its_weight_and_then_retires_the_incumbent_of_its_precision():
    old, fp4 = submission("old"), submission("fp4", precision="fp4")
    new = submission("new", "rollout.steps=2", "rollout.step_s=10", "rollout.replace=true", changed_at=100, ramp=0.25)
    assert [duties.advance_rollout(new, [old, fp4, new], [], [], now) for now in (109, 110, 120)] == [
        [],
        [SetWeight(new, 0.5)],
        [Deactivate(old, "Replaced by new."), SetWeight(new, 1)],
    ]
    assert duties.advance_rollout(new, [new], [], [], now=101) == [SetWeight(new, 1)]


def test_slow_live_traffic_rolls_back_unless_the_replies_are_generated():
    new, slow = submission("new", changed_at=100, ramp=1 / 16), [Sample("new", 100, 9000.0)] * 20
    [decision] = duties.advance_rollout(new, [submission("old"), new], slow, [], now=101)
    assert (type(decision), "Rolled back: the live p95" in decision.reason) == (duties.DeactivateUnlessSpared, True)
    assert duties.advance_rollout(replace(new, kind="chat"), [submission("old"), new], slow, [], now=101) == []


def test_votes_only_remove_one_of_two_deployed_submissions():
    liked, disliked, tallies = submission("a"), submission("b"), [{("a", "b"): 90, ("b", "a"): 10}]
    [decision] = duties.count_votes([liked, disliked], tallies, WATCH)
    assert (decision.submission, decision.figures["ratings"][0]["id"]) == (disliked, "a")
    assert duties.count_votes([disliked], tallies, WATCH) == []


def test_an_inactive_submission_expires_and_a_dry_run_only_flags_it():
    def decided(watch, now):
        return [type(decision) for decision in duties.expire([submission("a", status=Status.INACTIVE)], watch, now)]

    assert (decided(WATCH, 50), decided(WATCH, 51)) == ([], [duties.TearDown])
    assert (decided(replace(WATCH, dry_run=True), 51), decided(replace(WATCH, retention_s=None), 1e9)) == (
        [duties.Flag],
        [],
    )


def test_serve_is_made_to_match_the_registry():
    live, statuses = submission("missing"), {"fine": "RUNNING", "unwanted": "RUNNING", "broken": "DEPLOY_FAILED"}
    deployed = [live, submission("fine"), submission("broken")]
    assert duties.mismatched_applications(deployed, statuses) == {"missing", "unwanted", "broken"}
    assert duties.reconcile("a", [live], None, "") == [StartReplicas(live)]
    assert duties.reconcile("a", [replace(live, status=Status.INACTIVE)], "RUNNING", "") == [StopReplicas("a")]
    assert duties.reconcile("a", [live], "DEPLOYING", "") == []
    assert duties.reconcile("a", [live], "DEPLOY_FAILED", "Why.") == [
        Deactivate(live, "Its replicas did not start again. Why.")
    ]
