import pytest

from conf.errors import InputError
from conf.load import RECIPES as RECIPE_FILES
from conf.load import flatten, load, restore, walk
from conf.schema import Settings
from train.recipes import RECIPES


@pytest.mark.parametrize("path", sorted(RECIPE_FILES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_loads_and_survives_storing(path):
    settings = load(path.stem)
    assert settings.recipe in RECIPES
    assert restore(flatten(settings)) == settings


def test_every_setting_has_a_line_of_help():
    assert [key for key, field, _ in walk(Settings()) if not field.metadata["help"].endswith(".")] == []


def test_overrides_win_over_a_file_which_wins_over_its_recipe(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbftrain:\r\n  steps: 7\r\n  seed: 3\r\nslo.p50_ms: 9\r\n")
    settings = load(str(path), ["train.steps=8", "slo.p95_ms=null", "quant.keep_dense=[a, b]"])
    assert (settings.train.steps, settings.train.seed, settings.slo.p50_ms, settings.slo.p95_ms) == (8, 3, 9, None)
    assert settings.quant.keep_dense == ["a", "b"]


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
