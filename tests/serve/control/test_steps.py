"""The supervisor's steps on a real registry, under a clock that the test sets."""

import time

import pytest

from conf.load import load
from load_tests.report import Sample
from registry.stores import Stores
from registry.submission import Status
from serve.control.fleet import Fleet, Service
from serve.control.steps import Steps


@pytest.fixture
def fleet(monkeypatch):
    fleet = Fleet(Stores.from_environment(), Service("", {"watch.period_s": 100, "watch.retention_s": 1000}))
    monkeypatch.setattr("serve.control.applications.running", lambda: {s.id: "RUNNING" for s in fleet.registry.find()})
    monkeypatch.setattr("serve.control.applications.stop", lambda _: None)
    monkeypatch.setattr("serve.control.applications.wait_for", lambda *_: None)
    return fleet


def deploy(fleet, *overrides, ramp=1.0):
    id = fleet.registry.create("folder", "m", "bf16", load(None, ["kind=decision", *overrides])).id
    with fleet.artifacts.creating(id) as folder:
        folder.mkdir(parents=True)
        (folder / "validation.jsonl").touch()
    fleet.registry.move(id, Status.DEPLOYED, "Passed.", ramp=ramp)
    return id


def test_a_slow_submission_is_checked_twice_deactivated_and_later_torn_down(fleet, monkeypatch):
    slow, _ = deploy(fleet), deploy(fleet)

    def locust(target, _):
        return [Sample(target.models[0], 0, 9000.0 if target.models == [slow] else 9.0)] * 60

    monkeypatch.setattr("serve.control.checks.run_locust", locust)
    steps, start, history = Steps(fleet, lambda: now), time.time(), []
    for now in (start, start + 1, start + 99, start + 101, start + 2000):  # noqa: B007
        steps.run(steps.check_on_schedule)
        steps.run(steps.clean_up)
        history.append((fleet.registry.get(slow).status, fleet.registry.get(slow).strikes))
    assert history == [("deployed", 1)] * 3 + [("inactive", 0), ("torndown", 0)]
    assert slow not in fleet.artifacts.ids()


def test_a_replacement_is_completed_and_recorded(fleet, monkeypatch):
    old, new = deploy(fleet), deploy(fleet, "rollout.replace=true", ramp=1 / 16)
    monkeypatch.setattr("serve.control.applications.ask_gateway", lambda *_: [[], []])
    steps = Steps(fleet, lambda: time.time() + 1000)
    steps.run(steps.advance_rollouts)
    assert (fleet.registry.get(old).reason, fleet.registry.get(new).ramp) == (f"Replaced by {new}.", 1)
    assert fleet.registry.events(new)[-1].figures == {"ramp": 1}
