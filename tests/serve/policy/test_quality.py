import numpy as np
import pytest
from scipy import stats

from conf.schema import QualitySettings
from serve.policy.quality import is_worse, judge_quality


def refused(accuracy, drop, rows, shared):
    """Of 1,000 gates. On a `shared` part of the rows both models meet the same luck, as hard rows are hard for both."""
    random, count = np.random.default_rng(0), 0
    for _ in range(1000):
        luck = random.random(rows)
        other = np.where(random.random(rows) < shared, luck, random.random(rows))
        incumbent, newcomer = (1.0 * right for right in (luck < accuracy, other < accuracy - drop))
        count += is_worse((incumbent - newcomer).tolist(), QualitySettings.max_drop)
    return count


@pytest.mark.parametrize("shared", [0, 0.5])
@pytest.mark.parametrize("rows", [5, 10, 40, 500])
def test_an_equally_good_model_is_refused_at_most_once_in_twenty(rows, shared):
    assert refused(0.82, 0, rows, shared) <= 50


@pytest.mark.parametrize("shared", [0, 0.5])
def test_a_model_that_is_ten_points_worse_is_refused_on_500_rows(shared):
    assert refused(0.82, 0.1, 500, shared) >= 950


def test_the_bound_is_that_of_scipys_paired_test():
    incumbent, newcomer = np.random.default_rng(0).normal([[0.8], [0.6]], 0.1, (2, 30))
    bound = stats.ttest_rel(incumbent, newcomer, alternative="greater").confidence_interval(0.9).low
    assert [is_worse((incumbent - newcomer).tolist(), bound + off) for off in (-1e-6, 1e-6)] == [True, False]


@pytest.mark.parametrize(
    ("settings", "scores", "theirs", "verdict", "reason"),
    [
        ({}, [0.0] * 20, [1.0] * 20, "fail", "0.000 against 1.000 for old on 20 rows"),
        ({}, [0.99] * 20, [1.0] * 20, "pass", "not worse beyond doubt"),
        ({}, [0.0] * 20, [1.0] * 4 + [None] * 16, "not compared", "only 4 rows are new to both"),
        ({"min": 0.6, "max_drop": None}, [0.0, 1.0], [], "fail", "0.500 on 2 rows is below quality.min=0.6"),
        ({"min": 0.5}, [0.0, 1.0], [], "pass", "reaches quality.min=0.5; there is no fair comparison"),
        ({"min": 0.5}, [], [], "fail", "needs labelled rows"),
    ],
)
def test_a_verdict_gives_its_figures(settings, scores, theirs, verdict, reason):
    found = judge_quality(QualitySettings(**settings), "accuracy", scores, "old", theirs, "")
    assert (found["verdict"], reason in found["reason"]) == (verdict, True), found
