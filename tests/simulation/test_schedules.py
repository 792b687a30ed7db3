import asyncio
import time
from dataclasses import replace

import pytest

from registry.submission import Status
from serve.control.checks import Checks
from serve.gateway.monitor import Monitor
from serve.policy import rollouts
from serve.policy.health import Fate, Health
from tests.simulation import schedules
from tests.simulation.clock import blocking
from tests.simulation.schedules import DEFECTS, run


def faults_of(result):
    return result.healthy_removed, result.broken_canaries_kept, result.left_without_a_healthy_one


@pytest.mark.parametrize("seed", range(30))
def test_a_schedule_removes_what_is_broken_and_nothing_else(seed):
    assert faults_of(result := run(seed)) == ([], False, False), result.faults


@pytest.mark.parametrize("defect", DEFECTS)
def test_each_kind_of_broken_canary_is_rolled_back(defect):
    result = run(0, only=defect)
    assert (result.broken_canaries, faults_of(result)) == (True, ([], False, False))


def blame_every_failed_check(patch):
    def one_queue(monitor, id, original=Monitor.in_flight):
        return dict.fromkeys((True, False), original(monitor, id).total())

    patch.setattr(Monitor, "in_flight", one_queue)
    patch.setattr(Checks, "_run_in_service", Checks._gather)
    patch.setattr("serve.policy.recovery.flags_while_up", lambda *_: [])
    patch.setattr("serve.policy.duties._end_of_pause", lambda _: 0)


def take_lost_requests_for_answers(patch):
    def record(monitor, submission, attempt, original=Monitor.record):
        original(
            monitor,
            submission,
            attempt._replace(fate=Fate.ANSWERED, seconds=0) if attempt.fate == Fate.LOST else attempt,
        )

    patch.setattr(Monitor, "record", record)
    ignore_probes(patch)


def ramp_on_time_alone(patch):
    patch.setattr(rollouts, "_are_good", lambda *_: True)
    ignore_probes(patch)


def ignore_probes(patch):
    patch.setattr(Health, "after_probe", lambda health, answered: replace(health, has_answered=True))
    patch.setattr(Monitor, "_end_stuck_waits", lambda *_: None)
    patch.setattr("serve.policy.duties._rollout_needs_check", lambda *_: False)


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [(blame_every_failed_check, "spike"), (take_lost_requests_for_answers, "crashes"), (ramp_on_time_alone, "freezes")],
)
def test_the_simulation_catches_a_mistake_that_is_put_into_the_fleet(monkeypatch, mistake, fault):
    mistake(monkeypatch)
    seed = next(seed for seed in range(20) if any(faults_of(run(seed, only=fault))))
    monkeypatch.undo()
    assert not any(faults_of(run(seed, only=fault)))


def play(scene, **watch):
    """Runs `scene(world)` in a started world."""

    async def started(world, _):
        world.start()
        return await scene(world)

    return schedules.in_a_world(0, started, period_s=None, **watch)


def test_a_frozen_submission_costs_its_clients_seconds_and_with_no_sibling_they_get_a_503():
    async def scene(world):
        first, second = [(await world.submit("rollout.steps=0")).id for _ in range(2)]
        world.rate = 2
        for id in (first, second):
            await asyncio.sleep(10)
            assert {reply.error for reply in world.replies} == {None}
            world.serve.replicas(id)[0].freeze()
        await asyncio.sleep(10)
        assert max(reply.latency_ms for reply in world.replies) < 7000
        assert ((refusal := await world.ask()).error, refusal.latency_ms) == ("HTTP 503", 0)
        await asyncio.sleep(60)  # Serve replaces them
        assert ((await world.ask()).error, [s.flag for s in world.registry.find([Status.DEPLOYED])]) == (
            None,
            [None] * 2,
        )

    play(scene)


def test_a_long_reply_is_not_taken_for_a_stuck_one_and_is_drained_by_a_deactivation():
    async def scene(world):
        id = (await world.submit()).id
        world.serve.defects[id].slowdown = 600
        reply = asyncio.create_task(world.ask(timeout_s=300))
        await asyncio.sleep(1)
        await blocking(world.fleet.teardown, id)
        assert (reply.result().error, reply.result().latency_ms > 60_000) == (None, True)
        assert (world.serve.applications, world.fleet.artifacts.ids()) == ({}, set())

    play(scene)


def test_a_failing_submission_is_tried_again_gently_and_gets_its_share_back():
    async def scene(world):
        bad, _ = [(await world.submit("rollout.steps=0")).id for _ in range(2)]
        world.serve.defects[bad].raises, world.rate = True, 3
        await asyncio.sleep(100)
        tried = await world.dispatcher.monitor.attempts(bad, time.time() - 100)
        assert (5 < len(tried) < 15, {reply.error for reply in world.replies}) == (True, {None})
        world.serve.defects[bad].raises = False
        await asyncio.sleep(60)
        assert sum(reply.model == bad for reply in world.replies[-60:]) > 15

    play(scene)


@pytest.mark.parametrize(
    ("watch", "siblings", "status"),
    [
        ({}, 1, "inactive"),
        ({}, 0, "deployed"),
        ({"keep_last": False}, 0, "inactive"),
        ({"dry_run": True}, 1, "deployed"),
    ],
)
def test_one_that_can_never_start_again_leaves_by_the_one_rule(watch, siblings, status):
    async def scene(world):
        id, *_ = [(await world.submit("rollout.steps=0")).id for _ in range(1 + siblings)]
        await schedules.Faults(world).cannot_start(id)
        await asyncio.sleep(120)
        found = world.registry.get(id)
        assert (found.status, "did not start again. A file is missing." in (found.flag or found.reason)) == (
            status,
            True,
        )

    play(scene, **watch)


def test_storage_that_is_away_while_replicas_restart_ends_nothing():
    async def scene(world):
        id = (await world.submit()).id
        await schedules.Faults(world).storage_outage(id)
        await asyncio.sleep(90)
        assert ((await world.ask()).model, world.registry.get(id).flag) == (id, None)

    play(scene, keep_last=False)
