import json
import tarfile
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest

from conf.errors import InputError
from conf.kinds import kinds
from conf.load import flatten, load, restore, walk
from conf.migrations import original_key
from conf.recipe_table import recipe_files
from conf.schema import Settings
from train.recipes.base import recipe_named
from train.run.plan import Plan


@pytest.mark.parametrize("name", sorted(recipe_files()))
def test_every_shipped_recipe_loads_and_survives_storing(name):
    settings = load(name)
    assert recipe_named(settings.recipe).kind in kinds()
    assert restore(flatten(settings)) == settings


def test_every_setting_has_a_line_of_help():
    assert [key for key, rules, _ in walk(Settings()) if not rules.help.endswith(".")] == []


def test_loaded_settings_cannot_change():
    settings = load("decision", ["quant.keep_dense=[a]"])
    with pytest.raises(FrozenInstanceError):
        settings.train.steps = 1
    changed = settings.with_values({"train.steps": 1, "name": "new"})
    assert (changed.train.steps, changed.name, settings.train.steps, settings.name) == (1, "new", None, None)
    assert hash(settings) == hash(restore(flatten(settings)))  # so no part of it is a list


@pytest.fixture
def stored_plan():
    with tarfile.open(Path(__file__).parents[1] / "stored" / "format-1.tar.xz") as archive:
        return json.load(archive.extractfile("./joint/run.json"))


def test_a_released_run_keeps_the_name_of_its_folder(stored_plan):
    assert Plan.from_json(stored_plan).fingerprint() == "2e387a8f65"  # as the release of format 1 computes it


def test_a_renamed_key_works_under_each_of_its_names(stored_plan, monkeypatch):
    monkeypatch.setattr("conf.migrations.RENAMED", {"train.rate": "train.peak", "train.peak": "train.lr"})
    stored_plan["settings"]["train.rate"] = 0.25
    del stored_plan["settings"]["train.lr"]
    assert Plan.from_json(stored_plan).settings.train.lr == 0.25
    assert load(None, ["train.lr=1", "train.peak=2"]).train.lr == 2
    assert original_key("train.lr") == "train.rate"


def test_overrides_win_over_a_file_which_wins_over_its_recipe(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbftrain:\r\n  steps: 7\r\n  seed: 3\r\nslo.p50_ms: 9\r\n")
    settings = load(str(path), ["train.steps=8", "slo.p95_ms=null", "quant.keep_dense=[a, b]"])
    assert (settings.train.steps, settings.train.seed, settings.slo.p50_ms, settings.slo.p95_ms) == (8, 3, 9, None)
    assert settings.quant.keep_dense == ("a", "b")


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "007", "a=b: [c", "\\${x}"])
def test_a_value_stays_the_text_that_was_typed(text):
    assert restore(flatten(load(None, [f"data.question={text}"]))).data.question == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "did you mean 'train.steps'"),
        ("p95_ms=3", "did you mean 'slo.p95_ms'"),
        ("train.steps=many", "train.steps=many is not valid"),
        ("train.steps=0", "at least 1"),
        ("slo.p95_ms=nan", "finite"),
        ("serve.port=70000", "at most 65535"),
        ("serve.replicas=4-2", "a range such as 1-4"),
        ("precision=fp8", "one of bf16, fp4"),
        ("name=../x", "letters, digits"),
        ("steps", "key=value"),
    ],
)
def test_a_bad_setting_is_named_with_its_mend(override, message):
    with pytest.raises(InputError, match=message):
        load(None, [override])
