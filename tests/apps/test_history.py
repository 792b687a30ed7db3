"""`runs`, `prune`, and a submission's lineage."""

import hashlib
import json
import shutil

import pytest

from conf.load import load
from registry.stores import Stores
from registry.submission import Status
from serve.control.conversion import convert
from train.data.files import DataFile, public
from train.run.folder import RunFolder
from train.run.lock import only_trainer


@pytest.fixture
def copy_run(trained, home):
    def copy(name, **settings):
        run = RunFolder(str(shutil.copytree(trained, home / "runs" / name)))
        run.write("run.json", (plan := run.read_plan()) | {"settings": plan["settings"] | settings})
        return home / "runs" / name

    return copy


def submit(model, status):
    registry = Stores.from_environment().registry()
    id = registry.create(str(model), "tickets", "bf16", load(None)).id
    registry.move(id, status, "The test says so.")
    return id


def test_runs_are_listed_with_their_data_settings_figures_and_size(command, copy_run, start_loop, trained, tmp_path):
    first = copy_run("first")
    (copy_run("broken") / "run.json").write_text("{")
    start_loop(tmp_path / "elsewhere", "train.seed=3")
    listed = {run["name"]: run for run in command("runs").data["runs"]}
    assert {name: run["status"] for name, run in listed.items()} == {
        "first": "finished",
        "broken": "damaged",
        "elsewhere": "unfinished",
    }
    assert listed["elsewhere"]["changed"].keys() == {"model.base", "train.steps", "train.batch_size", "train.seed"}
    assert (
        listed["first"]["metrics"]["accuracy"]
        == json.loads((trained / "result.json").read_text())["metrics"]["accuracy"]
    )
    assert listed["first"]["size_bytes"] == sum(path.stat().st_size for path in first.rglob("*") if path.is_file())
    differences = command("runs", "fir", tmp_path / "elsewhere").data["differences"]
    assert (differences["train.seed"], "model.base" in differences) == ([0, 3], False)
    assert [command("runs", name).exit_status for name in ("nothing", "r")] == [2, 2]


def test_prune_first_says_what_it_would_remove_and_keeps_what_is_needed(command, copy_run, home, start_loop, tmp_path):
    base, _, old, training = map(copy_run, ("base", "spare", "old", "training"))
    served = copy_run("served", **{"model.base": str(base / "model")})
    submit(served / "model", Status.DEPLOYED)
    submit(old / "model", Status.FAILED)
    start_loop(tmp_path / "elsewhere")
    (home / "runs/link").symlink_to(tmp_path / "elsewhere")
    (home / "runs/adapter").mkdir()  # no run
    with only_trainer(RunFolder(str(training))):
        asked, before = command("prune").data, {path.name for path in (home / "runs").iterdir()}
        assert [removal["name"] for removal in command("prune", "spare").data["runs"]] == ["spare"]
        done = command("prune", "--yes").data
    assert (asked["removed"], done["removed"], asked["runs"]) == (False, True, done["runs"])
    parts = {removal["name"]: removal["part"] for removal in done["runs"]}
    assert parts == {"spare": "run", "old": "run", "base": "checkpoints", "served": "checkpoints"}
    assert before - {path.name for path in (home / "runs").iterdir()} == {"spare", "old"}
    assert (command("audit", served).exit_status, (tmp_path / "elsewhere/run.json").exists()) == (0, True)


def test_a_submission_shows_its_lineage_after_its_run_is_gone(command, start_loop, tickets, base, tmp_path):
    start_loop(tmp_path / "run", "train.lr=0.002", "watch.webhook=https://hooks.example/secret").train({"worker": "w"})
    registry = (stores := Stores.from_environment()).registry()
    id = submit(tmp_path / "run/model", Status.DEPLOYED)
    registry.update(id, **convert(registry.get(id), stores.artifacts_url, None, None))
    shutil.rmtree(tmp_path / "run")
    shown = command("status", id).data
    lineage, digest = shown["lineage"], hashlib.sha256(tickets.read_bytes()).hexdigest()
    assert lineage["data"] == {"train": {"rows": 40, "files": {str(tickets): digest}}}
    assert (lineage["changed"]["train.lr"], lineage["base"], lineage["base_revision"][:7]) == (
        0.002,
        str(base),
        "sha256:",
    )
    assert (shown["share"], shown["age_s"] > 0, "secret" in json.dumps(shown)) == (1, True, False)


def test_each_shard_has_its_own_hash_and_no_place_holds_a_secret(tmp_path):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text(name)
    expected = {str(tmp_path / name): hashlib.sha256(name.encode()).hexdigest() for name in ("a.csv", "b.csv")}
    assert DataFile(str(tmp_path), tmp_path).hashes() == expected
    assert public("https://me:secret@host/rows.csv?signature=secret") == "https://host/rows.csv"
