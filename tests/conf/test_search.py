import pytest

from conf.errors import InputError
from conf.load import load, override
from conf.search import Search


def trials(*arguments):
    settings = load(None, (search := Search.of(arguments)).common)
    return [override(settings, overrides) for overrides in search.trials(settings)]


def test_a_grid_has_every_combination_and_other_commas_stay_text():
    found = trials("train.lr=1e-4, 1e-3", "model.head=[joint,readout]", "data.question=a,b", "model.base=../x")
    assert [(one.train.lr, one.model.head) for one in found] == [
        (lr, head) for lr in (1e-4, 1e-3) for head in ("joint", "readout")
    ]
    assert {(one.data.question, one.model.base) for one in found} == {("a,b", "../x")}


def test_a_wide_range_is_even_in_its_logarithm_and_the_same_each_time():
    search = Search.of(["train.lr=1e-5..1e-1", "model.lora_rank=4..8"])
    drawn = search.trials(settings := load(None, ["tune.samples=400"]))
    rates, ranks = ([float(trial[index].partition("=")[2]) for trial in drawn] for index in range(2))
    assert (170 < sum(rate < 1e-3 for rate in rates) < 230, set(ranks)) == (True, {4, 5, 6, 7, 8})
    assert search.trials(settings) == drawn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.lr=1e-3"], "Name values to try"),
        (["train.lr=1e-2..1e-3"], "two rising numbers"),
        (["train.lr=1e-3,fast"], "train.lr=fast is not valid"),
        (["train.lr=0..1", "train.seed=1,2", "tune.samples=501"], "1,002 trials"),
    ],
)
def test_a_bad_search_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        trials(*arguments)
