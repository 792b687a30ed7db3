import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st

from conf.errors import CheckError, InputError
from conf.load import load
from conf.schema import RolloutSettings, Settings
from registry.artifacts import MANIFEST, Artifacts, cache_root, file_hash
from registry.database import connect
from registry.lease import lease
from registry.store import Registry
from registry.submission import Status
from registry.tables import leases, metadata
from serve.policy.routing import Routes, ramp_after

ALLOWED = {
    *[("pending", to) for to in ("deployed", "inactive", "failed")],
    *[(source, "torndown") for source in ("deployed", "inactive", "failed")],
    ("deployed", "inactive"),
    ("inactive", "deployed"),
}


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def registry(request, tmp_path_factory):
    if request.param == "postgres":
        return Registry(request.getfixturevalue("postgres")())
    return Registry(f"sqlite:///{tmp_path_factory.mktemp('registry')}/registry.db")


def new(registry, *overrides, name="m"):
    return registry.create("folder", name, "bf16", load(None, overrides))


def test_the_migrations_give_the_tables(registry):
    with registry.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


@given(st.lists(st.sampled_from(Status), max_size=6))
def test_only_allowed_changes_of_status_happen_and_each_leaves_its_reason(registry, moves):
    id, history = registry.create("folder", "m", "bf16", Settings()).id, ["pending"]
    for status in moves:
        allowed = (history[-1], status) in ALLOWED
        assert registry.move(id, status, f"to {status}") == allowed
        if allowed:
            history.append(status)
    assert registry.get(id).status == history[-1]
    assert [event.message for event in registry.events(id)] == ["Submitted.", *(f"to {s}" for s in history[1:])]


def test_rows_with_the_same_settings_restore_them_once(registry):
    id = new(registry, "slo.p95_ms=123").id
    assert registry.get(id).settings is registry.get(id).settings is not new(registry).settings


def test_of_racing_callers_one_changes_the_status(registry):
    id = new(registry).id
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: registry.move(id, Status.FAILED, "race"), range(8))) == 1


def test_a_second_vote_on_a_request_replaces_the_first(registry):
    id = new(registry, name="voted").id
    for key, winner, loser in [("r1", id, None), ("r2", id, None), ("r1", None, id)]:
        registry.vote(key, "voted", winner, loser)
    assert registry.tallies()["voted"] == {(id, None): 1, (None, id): 1}


def test_a_lease_has_one_holder_until_that_one_ends_or_falls_silent(registry):
    with lease(registry.engine, "job", ttl_s=1):
        time.sleep(1.2)
        with lease(registry.engine, "job", wait=False) as held:
            assert not held
    with registry.engine.begin() as connection:
        connection.execute(leases.insert().values(name="job", holder="killed", expires_at=time.time() - 1))
    with lease(registry.engine, "job", wait=False) as held:
        assert held


def test_a_registry_from_a_newer_release_is_refused(tmp_path):
    with connect.__wrapped__(url := f"sqlite:///{tmp_path}/registry.db").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="newer release"):
        Registry(url)


@pytest.mark.parametrize("where", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_artifacts_are_verified_and_removed_one_by_one(where, tmp_path, request):
    artifacts = Artifacts(f"{request.getfixturevalue('s3')}/artifacts-alone" if where == "s3" else str(tmp_path))
    for id in "ab":
        with artifacts.creating(id) as folder:
            folder.mkdir(parents=True)
            (folder / "weights").write_bytes(b"good")
            (folder / MANIFEST).write_text(json.dumps({"files": {"weights": file_hash(folder / "weights")}}))
            digest = file_hash(folder / MANIFEST)
    (artifacts.fetch("a", digest) / "weights").write_bytes(b"evil")
    if where == "s3":  # only the cache was damaged
        assert artifacts.fetch("a", digest) == cache_root() / "a" / "model"
        (artifacts._root / "a" / "model" / "weights").write_bytes(b"evil")
        (cache_root() / "a" / "model" / "weights").unlink()
    with pytest.raises(CheckError, match="weights is missing or was altered"):
        artifacts.fetch("a", digest)
    artifacts.remove("a")
    assert artifacts.ids() == {"b"}
    assert (artifacts.fetch("b", digest) / "weights").read_bytes() == b"good"


def test_a_growing_share_only_ever_moves_users_to_the_new_submission(tmp_path):
    registry = Registry(f"sqlite:///{tmp_path}/registry.db")
    old, young = (replace(new(registry), id=id, status=Status.DEPLOYED) for id in ("old", "young"))
    ramps = [ramp_after(RolloutSettings(steps=3, step_s=10), seconds) for seconds in (0, 10, 29, 30, 999)]
    assert ramps == [1 / 8, 1 / 4, 1 / 2, 1, 1]
    moved = set()
    for ramp in ramps:
        routes = Routes([old, replace(young, ramp=ramp)], None)
        chosen = {user: routes.ranked("m", str(user))[0].id for user in range(4000)}
        assert Counter(chosen.values())["young"] / 4000 == pytest.approx(ramp / (1 + ramp), abs=0.025)
        assert moved <= (moved := {user for user, id in chosen.items() if id == "young"})
