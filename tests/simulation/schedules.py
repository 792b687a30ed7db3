"""Seeded schedules of faults, and the promises that the fleet must keep under each."""

import asyncio
import logging
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from registry.store import Registry
from registry.submission import Status
from tests.simulation import clock
from tests.simulation.serve import SERVICE_S
from tests.simulation.world import World

DEFECTS = "crashes", "freezes", "cannot_start", "is_slow", "raises"  # a submission's own, and lasting
SHARED = "spike", "busy_node", "node_pause", "node_crash", "storage_outage", "database_outage"
PASSING = "crash_once", "freeze_once", "slow_spell"  # of one established submission, which then recovers
STEPS, STEP_S = 3, 40
SETTLE_S = 600  # the longest that the fleet is given after the last fault


@dataclass
class Result:
    seed: int
    faults: list[str] = field(default_factory=list)
    healthy_removed: list[str] = field(default_factory=list)  # with their reasons
    broken_canaries: int = 0
    broken_canaries_kept: int = 0
    seconds_to_roll_back: float | None = None
    broken_incumbents: int = 0
    broken_incumbents_kept: int = 0
    rollouts_unfinished: int = 0
    left_without_a_healthy_one: bool = False


class Faults:
    """Each method takes the id of the submission that it hits, which a shared fault may ignore."""

    def __init__(self, world):
        self.world, self.serve, self.between = world, world.serve, world.random.uniform

    async def crashes(self, id):
        self.serve.defects[id].after_each_start = "crash"
        await self.crash_once(id)

    async def freezes(self, id):
        self.serve.defects[id].after_each_start = "freeze"
        for replica in self.serve.replicas(id):
            replica.freeze()

    async def cannot_start(self, id):
        self.serve.defects[id].cannot_start = True
        await self.crash_once(id)

    async def is_slow(self, id):
        self.serve.defects[id].slowdown = self.between(10, 30)

    async def raises(self, id):
        self.serve.defects[id].raises = True

    async def crash_once(self, id):
        for replica in self.serve.replicas(id):
            replica.crash()

    async def freeze_once(self, id):
        for replica in self.serve.replicas(id):
            replica.freeze(self.between(3, 30))

    async def slow_spell(self, id):
        self.serve.defects[id].slowdown = self.between(5, 20)
        await asyncio.sleep(self.between(5, 20))
        self.serve.defects[id].slowdown = 1

    async def spike(self, _):
        extra = self.between(1.2, 3) * len(self.serve.applications) / SERVICE_S
        self.world.rate += extra
        await asyncio.sleep(self.between(10, 120))
        self.world.rate -= extra

    async def busy_node(self, _):
        self.serve.node_slowdown = self.between(3, 15)
        await asyncio.sleep(self.between(10, 180))
        self.serve.node_slowdown = 1

    async def node_pause(self, _):
        seconds = self.between(3, 30)
        for replica in self.serve.replicas():
            replica.freeze(max(seconds, replica.frozen_until - asyncio.get_running_loop().time()))

    async def node_crash(self, _):
        for replica in self.serve.replicas():
            replica.crash()

    async def storage_outage(self, id):
        root = self.world.folder / "artifacts"
        away, self.serve.is_storage_away = root.rename(root.with_name("away")), True
        await (self.crash_once if self.world.random.random() < 0.5 else self.node_crash)(id)
        await asyncio.sleep(self.between(30, 120))
        away.rename(root)
        self.serve.is_storage_away = False

    async def database_outage(self, _):
        self.world.is_database_away = True
        await asyncio.sleep(self.between(5, 60))
        self.world.is_database_away = False


async def _play(world, patch, result, only):
    random, registry, loop, broken = world.random, world.registry, asyncio.get_running_loop(), {}
    limits = random.choice([(), ("slo.p95_ms=1000",), ("slo.p50_ms=600", "slo.p95_ms=null", "stress.requests=20")])
    common = *limits, f"serve.queue={random.choice([2, 8, 32])}"
    rollout = (
        f"rollout.steps={STEPS}",
        f"rollout.step_s={STEP_S}",
        f"rollout.replace={bool(only) or random.random() < 0.7}",
    )
    has_canary = only in DEFECTS if only else random.random() < 0.6
    world.start()
    count = 1 if has_canary and (only or random.random() < 0.7) else 2
    ids = [(await world.submit(*common, "rollout.steps=0")).id for _ in range(count)]
    canary = (await world.submit(*common, *rollout)).id if has_canary else None
    everyone = [*ids, *filter(None, [canary])]
    assert len(registry.find([Status.DEPLOYED])) == len(everyone), "a healthy model failed its first check"
    world.rate = random.choice([0, 0.2, 1, 2, 3])

    def healthy():
        return {submission.id for submission in registry.find([Status.DEPLOYED])} - broken.keys()

    def move(self, id, status, reason, *more, original=Registry.move, **options):
        before, moved = healthy(), original(self, id, status, reason, *more, **options)
        if moved and id in before and not reason.startswith("Replaced by"):
            result.healthy_removed.append(reason)
        if moved and id == canary and id in broken:
            result.seconds_to_roll_back = loop.time() - broken[id]
        result.left_without_a_healthy_one |= bool(before) and not healthy()
        return moved

    async def inject(fault, id, after_s):
        await asyncio.sleep(after_s)
        result.faults.append(f"{fault} at {after_s:.0f} s on {'the canary' if id == canary else id}")
        if fault in DEFECTS:
            broken[id] = loop.time()
        await getattr(Faults(world), fault)(id)

    # A canary that breaks during its last step cannot be told from a successor that breaks just after it.
    latest_s, victim = (STEPS - 1) * STEP_S, canary if canary and (only or random.random() < 0.8) else ids[0]
    planned = [(fault, random.choice(everyone)) for fault in random.sample(SHARED, random.choice([0, 1, 1, 2]))]
    if random.random() < 0.5:
        planned.append((random.choice(DEFECTS), victim))
    if random.random() < 0.3 and not (victim == ids[-1] and any(fault in DEFECTS for fault, _ in planned)):
        planned.append((random.choice(PASSING), ids[-1]))
    patch.setattr(Registry, "move", move)
    await asyncio.gather(
        *(inject(*fault, random.uniform(0, latest_s)) for fault in ([(only, victim)] if only else planned))
    )

    for waited_s in range(0, SETTLE_S, 10):
        await asyncio.sleep(10)
        deployed = registry.find([Status.DEPLOYED])
        if waited_s >= 60 and not any(s.id in broken or s.strikes or s.is_canary for s in deployed):
            break
    kept = {s.id for s in deployed} & broken.keys() if len(deployed) > 1 or canary in broken else set()
    result.broken_canaries, result.broken_canaries_kept = canary in broken, canary in kept
    result.broken_incumbents, result.broken_incumbents_kept = len(broken.keys() - {canary}), len(kept - {canary})
    result.rollouts_unfinished = sum(s.is_canary and s.id not in broken for s in deployed)
    if healthy():
        world.rate = 0
        await asyncio.sleep(30)
        result.left_without_a_healthy_one |= bool((await world.ask()).error)


def run(seed, only=None):
    """Plays the schedule of a seed, or with `only`, that one fault."""
    result = Result(seed)
    in_a_world(seed, lambda world, patch: _play(world, patch, result, only), period_s=(20, 60)[seed % 2])
    return result


def in_a_world(seed, play, **watch):
    errors = []

    async def main(folder):
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context))
        await play(World(patch, folder, seed, **watch), patch)
        loop.set_exception_handler(lambda *_: None)  # what is still running is cancelled now

    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("seatrial"), "disabled", True)
        with asyncio.Runner(loop_factory=clock.VirtualLoop) as runner:
            clock.install(patch, runner.get_loop())
            runner.run(main(Path(scratch)))
    assert not errors, errors
