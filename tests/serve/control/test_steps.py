"""The supervisor's steps and the operator's actions on a real registry, under a clock that the test sets."""

import time
from types import SimpleNamespace

import pytest
import sqlalchemy as sql

from conf.errors import CheckError, InputError, OutageError
from conf.load import load
from load_tests.report import Sample
from registry.stores import Stores
from serve.control import actions, pipeline
from serve.control.fleet import Fleet, Service
from serve.control.steps import Steps
from serve.control.webhook import Webhook
from serve.policy.health import Health
from tests.support import servers


@pytest.fixture
def cluster(monkeypatch):
    """Every submission runs and is live, apart from those in `down`."""
    cluster, registry = SimpleNamespace(down=set(), latency_ms={}), Stores.from_environment().registry()

    def health(submission):
        return Health(has_answered=True, missed_probes=2 * (submission.id in cluster.down))

    def locust(target, _):
        return [Sample(target.models[0], 0, cluster.latency_ms.get(target.models[0], 9.0))] * 60

    for name, played in {
        "applications.is_supervised": lambda: True,
        "applications.ask_replicas": lambda *_: [],
        "hosting.Hosting.ensure": lambda *_: None,
        "evidence.health": lambda: {submission.id: health(submission) for submission in registry.find()},
        "evidence.probed": lambda submissions: [(submission, health(submission)) for submission in submissions],
        "checks.run_locust": locust,
    }.items():
        monkeypatch.setattr(f"serve.control.{name}", played)
    return cluster


def fleet_with(**watch):
    return Fleet(Stores.from_environment(), Service("", {f"watch.{key}": value for key, value in watch.items()}))


@pytest.fixture
def fleet(cluster):
    return fleet_with(period_s=100, retention_s=1000)


def stored(fleet, *overrides):
    id = fleet.create(f"folder-{time.time()}", "bf16", load(None, ["kind=decision", "name=m", *overrides])).id
    with fleet.artifacts.creating(id) as folder:
        folder.mkdir(parents=True)
        (folder / "validation.jsonl").touch()
    fleet.registry.update(id, artifact_hash="stored")
    return id


def deploy(fleet, *overrides):
    return pipeline.finish(fleet, stored(fleet, *overrides)).id


def statuses(fleet, *ids):
    return [fleet.registry.get(id).status for id in ids]


def check_twice(fleet, id):
    return [fleet.stress(id, fleet.registry.get(id).settings) for _ in range(2)][-1]


def test_a_slow_submission_is_checked_twice_deactivated_and_later_torn_down(fleet, cluster):
    slow, _ = deploy(fleet), deploy(fleet, "rollout.steps=0")
    cluster.latency_ms[slow] = 9000.0
    steps, start, history = Steps(fleet, lambda: now), time.time() + 100, []
    for now in (start, start + 1, start + 99, start + 101, start + 2000):  # noqa: B007
        steps.run(steps.check_on_schedule)
        steps.run(steps.clean_up)
        history.append((fleet.registry.get(slow).status, fleet.registry.get(slow).strikes))
    assert history == [("deployed", 1)] * 3 + [("inactive", 0), ("torndown", 0)]
    assert slow not in fleet.artifacts.ids()


def test_a_sibling_without_a_replica_is_not_live_for_keep_last(fleet, cluster):
    slow, silent = deploy(fleet), deploy(fleet, "rollout.steps=0")
    cluster.latency_ms[slow], cluster.down = 9000.0, {silent}
    assert "it is the last live submission" in check_twice(fleet, slow).flag
    cluster.down = set()
    assert fleet.stress(slow, fleet.registry.get(slow).settings).status == "inactive"


@pytest.mark.parametrize(("sibling_ms", "status"), [(9.0, "inactive"), (18.0, "inactive"), (300.0, "deployed")])
def test_a_slowdown_that_a_sibling_shares_is_no_strike(fleet, cluster, sibling_ms, status):
    strict, lenient = deploy(fleet, "slo.p95_ms=100"), deploy(fleet, "rollout.steps=0")
    cluster.latency_ms = {strict: 300.0, lenient: sibling_ms}
    found = check_twice(fleet, strict)
    assert (found.status, found.figures["stress"]["control"]["id"]) == (status, lenient)


def test_a_replacement_is_completed_on_passed_checks_and_a_dry_run_only_flags_the_incumbent(cluster):
    for is_dry, status in ((False, "inactive"), (True, "deployed")):
        fleet, name = fleet_with(period_s=None, dry_run=is_dry), f"name=m{is_dry}"
        old, new = deploy(fleet, name), deploy(fleet, name, "rollout.replace=true", "rollout.steps=2")
        steps, weights = Steps(fleet, lambda: time.time() + 1000), []
        for step in (steps.advance_rollouts, steps.check_on_schedule) * 2 + (steps.advance_rollouts,):
            steps.run(step)
            weights.append(fleet.registry.get(new).ramp)
        retired = fleet.registry.get(old)
        assert (weights, retired.status) == ([0.25, 0.25, 0.5, 0.5, 1], status)
        assert (retired.flag or retired.reason).startswith(f"Replaced by {new}.")


def test_a_rollout_is_paused_resumed_promoted_and_rolled_back(fleet, cluster):
    old, new = deploy(fleet), deploy(fleet, "rollout.replace=true")
    assert [action(fleet, new).is_paused for action in (actions.pause, actions.pause, actions.resume)] == [
        True,
        True,
        False,
    ]
    cluster.down = {new}
    with pytest.raises(CheckError, match="no healthy replica"):
        actions.promote(fleet, new)
    cluster.down = {old}
    assert [actions.promote(fleet, new).ramp for _ in range(2)] == [1, 1]
    with pytest.raises(CheckError, match=f"so {new} stays deployed"):
        actions.rollback(fleet, "m")
    assert statuses(fleet, old, new) == ["inactive", "deployed"]
    cluster.down = set()
    assert (actions.rollback(fleet, "m").id, statuses(fleet, old, new)) == (old, ["deployed", "inactive"])
    for action, target in (
        (actions.rollback, "m"),
        (actions.rollback, "other"),
        (actions.pause, old),
        (actions.promote, new),
    ):
        with pytest.raises(InputError):
            action(fleet, target)


@pytest.mark.parametrize("outage", [OutageError("Away."), sql.exc.OperationalError("", None, OSError("Away."))])
def test_a_pipeline_outlasts_an_outage_and_one_that_does_not_stays_pending(fleet, monkeypatch, outage):
    failures = [outage] * 2

    def ensure(*_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr("serve.control.hosting.Hosting.ensure", ensure)
    monkeypatch.setattr(pipeline, "OUTAGE_PAUSE_S", 0.01)
    assert statuses(fleet, deploy(fleet)) == ["deployed"]
    failures += [outage] * 1000
    with pytest.raises(OutageError, match="stays pending"):
        pipeline.finish(fleet, id := stored(fleet, "serve.start_timeout_s=1"))
    assert (statuses(fleet, id), fleet.registry.get(id).attempts, id in fleet.artifacts.ids()) == (["pending"], 0, True)


def test_nothing_is_stored_in_place_of_an_artifact_folder_that_is_away(fleet, home, monkeypatch):
    monkeypatch.setattr(pipeline, "OUTAGE_PAUSE_S", 0.1)
    deploy(fleet)
    (home / "artifacts").rename(home / "away")
    with pytest.raises(OutageError, match="stays pending.*there is no folder"):
        pipeline.finish(fleet, fleet.create("folder", "bf16", load(None, ["name=m", "serve.start_timeout_s=1"])).id)
    assert not (home / "artifacts").exists()


def test_a_teardown_that_cannot_delete_says_so_and_is_tried_again(fleet, monkeypatch):
    id, steps = deploy(fleet), Steps(fleet, time.time)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        assert "could not be deleted" in fleet.teardown(id).flag
        steps.run(steps.clean_up)
    steps.run(steps.clean_up)
    assert (fleet.artifacts.ids(), fleet.registry.get(id).flag) == (set(), None)


def test_the_webhook_hears_each_change_in_order_across_its_own_failure_and_a_restart(fleet):
    with servers.webhook() as receiver:
        fleet.deactivate(id := deploy(fleet), "Asked for by <!channel> & more.")
        receiver.status, webhook = 503, Webhook(fleet.registry, receiver.url)
        webhook.deliver(now=0)
        receiver.status = 200
        webhook.deliver(now=0.5)  # it pauses after a failure
        assert receiver.heard == []
        for _ in range(2):
            Webhook(fleet.registry, receiver.url).deliver(now=0)
    assert [body["event"]["name"] for body in receiver.heard] == ["pending", "deployed", "inactive"]
    assert receiver.heard[-1]["text"] == f"{id} (inactive): Asked for by &lt;!channel&gt; &amp; more."
