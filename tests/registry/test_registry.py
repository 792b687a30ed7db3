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

from conf.errors import CheckError, InputError, OutageError
from conf.load import load
from conf.schema import Settings
from registry.artifacts import MANIFEST, Artifacts, cache_root, file_hash
from registry.database import connect
from registry.lease import LeaseLostError, lease
from registry.store import Registry
from registry.submission import Cause, Status
from registry.tables import leases, metadata
from serve.policy.routing import Routes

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


def test_a_holder_that_paused_and_was_replaced_can_write_nothing(registry, tmp_path):
    id = new(registry).id
    with lease(registry.engine, "paused"):
        registry.update(id, strikes=1)
        with registry.engine.begin() as connection:
            connection.execute(leases.update().where(leases.c.name == "paused").values(holder="its successor"))
        for write in (
            lambda: registry.update(id, strikes=2),
            lambda: registry.move(id, Status.FAILED, "Too late."),
            lambda: registry.log(id, "stage", "convert", "done"),
            lambda: Artifacts(str(tmp_path)).remove(id),
        ):
            with pytest.raises(LeaseLostError, match="another has taken over paused"):
                write()
    assert (registry.get(id).strikes, registry.get(id).status, len(registry.events(id))) == (1, "pending", 1)
    with lease(registry.engine, "paused", wait=False) as held:
        assert not held  # leaving did not release its successor's


def test_flags_of_several_causes_come_and_go_apart_and_racing_writers_lose_none(registry):
    id = new(registry).id
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda cause: registry.flag(id, cause, f"{cause}."), Cause))
    assert registry.get(id).flags == {cause: f"{cause}." for cause in Cause}
    for cause in Cause:
        registry.flag(id, cause, "Reworded." if cause == Cause.DOWN else None)
    names = Counter(event.name for event in registry.events(id))
    assert (registry.get(id).flag, names["flagged"], names["cleared"]) == ("Reworded.", len(Cause), len(Cause) - 1)


def test_a_registry_from_a_newer_release_is_refused(tmp_path):
    with connect.__wrapped__(url := f"sqlite:///{tmp_path}/registry.db").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="newer release"):
        Registry(url)


@pytest.mark.parametrize("where", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_artifacts_are_verified_and_removed_one_by_one(where, tmp_path, request, monkeypatch):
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
    if where == "s3":
        with monkeypatch.context() as patch, pytest.raises(CheckError, match="could not be deleted"):
            patch.setattr(artifacts._root.fs, "rm", lambda *_, **__: [])  # as s3fs does without the right to delete
            artifacts.remove("a")
    artifacts.remove("a")
    assert artifacts.ids() == {"b"}
    assert (artifacts.fetch("b", digest) / "weights").read_bytes() == b"good"


def test_storage_that_does_not_answer_is_an_outage_and_no_damage(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionRefusedError("No one listens.")

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.find", refuse)
    for artifacts in (Artifacts("memory://artifacts"), Artifacts(str(tmp_path / "not mounted"))):
        assert not artifacts.is_reachable()
        with pytest.raises(OutageError, match="storage is away"):
            artifacts.fetch("a", "hash")


def test_a_growing_share_only_ever_moves_users_to_the_new_submission(tmp_path):
    registry = Registry(f"sqlite:///{tmp_path}/registry.db")
    old, young = (replace(new(registry), id=id, status=Status.DEPLOYED) for id in ("old", "young"))
    ramps = [1 / 8, 1 / 4, 1 / 2, 1]
    moved = set()
    for ramp in ramps:
        routes = Routes([old, replace(young, ramp=ramp)], None)
        chosen = {user: routes.ranked("m", str(user))[0].id for user in range(4000)}
        assert Counter(chosen.values())["young"] / 4000 == pytest.approx(ramp / (1 + ramp), abs=0.025)
        assert moved <= (moved := {user for user, id in chosen.items() if id == "young"})
