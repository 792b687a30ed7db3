import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.schema import SloSettings, StressSettings, WatchSettings
from load_tests.report import Sample, summarise
from serve.policy import ratings
from serve.policy.verdicts import Outcome, judge, live_failures, live_slowness, spared_by, strikes_after

SLO = SloSettings(p95_ms=100)


def samples(latencies, failures=0):
    return [Sample("m", 0, float(ms)) for ms in latencies] + [Sample("m", 0, 1, "HTTP 500")] * failures


def test_percentiles_are_interpolated_linearly():
    report = summarise(samples([2.314595, 1.336751, 1.304650, 1.369518, 1.353243]))
    assert list(report.percentiles_ms) == [f"p{q}" for q in (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)]
    found = [report.percentiles_ms[key] for key in ("p5", "p50", "p95", "p99")]
    assert [*found, report.mean_ms] == pytest.approx([1.31107, 1.35324, 2.12558, 2.27679, 1.53575], abs=1e-5)


def test_one_sample_is_not_rounded_and_failures_have_no_latency():
    assert summarise(samples([1239], failures=2)).percentiles_ms["p95"] == 1239
    assert summarise(samples([], failures=2)).percentiles_ms == {}


@pytest.mark.parametrize(
    ("latencies", "failures", "slo", "outcome", "reason"),
    [
        ([50] * 60, 0, SLO, "pass", "p95 50 ms"),
        ([50] * 50 + [300] * 10, 0, SLO, "fail", "p95 of 300.0 ms is above slo.p95_ms=100"),
        ([50] * 2, 1, SLO, "inconclusive", "3 requests are too few"),
        ([500] * 59, 0, SLO, "inconclusive", "p95 needs 60 replies"),
        ([50] * 299, 0, SloSettings(p99_ms=100), "inconclusive", "p99 needs 300 replies"),
        ([50] * 60, 1, SLO, "inconclusive", "may be above slo.error_rate"),
        ([50] * 60, 6, SLO, "fail", "HTTP 500"),
        ([], 60, SLO, "fail", "60 of 60 requests failed"),
    ],
)
def test_a_verdict_gives_its_figures(latencies, failures, slo, outcome, reason):
    verdict = judge(summarise(samples(latencies, failures)), slo)
    assert verdict.outcome == outcome
    assert reason in verdict.reason


def test_a_relative_limit_follows_the_incumbent():
    slo, candidate = SloSettings(p95_ms=None, p50_ratio=1.5), summarise(samples([160] * 30))
    assert judge(candidate, slo, summarise(samples([100] * 30))).outcome == Outcome.FAIL
    assert judge(candidate, slo, summarise(samples([110] * 30))).outcome == Outcome.PASS
    assert judge(candidate, slo).outcome == Outcome.PASS


@given(st.lists(st.floats(0, 1e4), max_size=100), st.integers(0, 5), st.floats(1, 100))
def test_being_slower_never_turns_a_fail_into_a_pass(latencies, failures, factor):
    before = judge(summarise(samples(latencies, failures)), SLO).outcome
    after = judge(summarise(samples([factor * ms for ms in latencies], failures)), SLO).outcome
    assert before == Outcome.PASS or after != Outcome.PASS


def deactivations(p95_ms, error_rate, checks, random):
    """The check at which each deactivation came. Latencies are log-normal, with a p95 of 2.3 medians."""
    strikes, found = 0, []
    for check in range(checks):
        count = StressSettings.requests
        failures = random.binomial(count, error_rate)
        latencies = p95_ms * np.exp(0.5 * (random.standard_normal(count - failures) - 1.645))
        strikes = strikes_after(strikes, judge(summarise(samples(latencies, failures)), SLO).outcome)
        if strikes >= WatchSettings.failures:
            strikes, found = 0, [*found, check]
    return found


def test_a_model_well_inside_its_slo_is_hardly_ever_deactivated():
    assert len(deactivations(70, 0.002, 1000, np.random.default_rng(0))) < 10


def test_a_model_at_twice_its_limit_is_deactivated_within_three_checks():
    random = np.random.default_rng(0)
    assert sum(bool(deactivations(200, 0.002, 3, random)) for _ in range(1000)) > 950


def test_live_traffic_rolls_back_only_beyond_doubt():
    none, broken = summarise([]), summarise(samples([50] * 20, failures=8))
    assert live_slowness(samples([50] * 90 + [300] * 10), SLO, none) is None
    assert "live p95" in live_slowness(samples([300] * 20), SLO, none)
    assert live_slowness(samples([300] * 19), SLO, none) is None
    assert "live failures" in live_failures(broken, SLO, none)
    assert live_failures(broken, SLO, incumbent=broken) is None  # requests that break any model


def test_a_report_gives_the_rate_that_was_held():
    def held(latency_ms, error=lambda _: None, pause_s=0):
        sent = [
            Sample("m", index / 10 + pause_s * (index >= 50), latency_ms(index), error(index)) for index in range(100)
        ]
        return summarise(sent).held_rate

    assert [held(lambda _: 900), held(lambda _: 900, pause_s=5)] == pytest.approx([10, 10])
    assert held(lambda index: 200 + 100 * index) == pytest.approx(5, rel=0.01)  # each takes 0.2 s, one at a time
    assert held(lambda _: 50, error=lambda index: "HTTP 429" if index % 4 else None) == pytest.approx(2.5)
    assert summarise(samples([50] * 9)).held_rate is None


def test_the_last_submission_and_a_dry_run_are_spared():
    assert spared_by(WatchSettings(), is_last=False) is None
    assert "last live" in spared_by(WatchSettings(), is_last=True)
    assert spared_by(WatchSettings(keep_last=False), is_last=True) is None
    assert "dry_run" in spared_by(WatchSettings(dry_run=True), is_last=False)


def test_thumbs_give_a_rate_with_its_standard_error():
    rows = {row.id: row for row in ratings.fit({("a", None): 8, (None, "a"): 9, (None, "b"): 17}).rows()}
    assert rows["a"].thumbs_up_error == pytest.approx(0.121, abs=5e-4)
    assert rows["b"].thumbs_up_rate == 0
    assert math.isfinite(rows["b"].low) and rows["b"].high < rows["a"].rating


def test_ten_wins_to_one_are_400_elo_points():
    best, worst = ratings.fit({("a", "b"): 10_000, ("b", "a"): 1_000}).rows()
    assert (best.id, best.rating - worst.rating) == ("a", pytest.approx(400, abs=0.5))
    assert best.low < best.rating == pytest.approx(1200, abs=0.5)


def voted_out(chance_that_a_wins, random):
    """Who goes, when 2,000 preferences come in and are looked at after every 20."""
    wins = np.cumsum(random.binomial(20, chance_that_a_wins, 100))
    for look, won in enumerate(wins, 1):
        tally = {("a", "b"): won, ("b", "a"): 20 * look - won}
        if losers := ratings.underperformers(ratings.fit(tally), {"a", "b"}, WatchSettings.vote_alpha):
            return next(iter(losers))
    return None


def test_repeated_looks_rarely_part_equally_liked_models_and_find_a_worse_one():
    random = np.random.default_rng(0)
    assert sum(bool(voted_out(0.5, random)) for _ in range(300)) < 0.05 * 300
    assert {voted_out(0.6, random) for _ in range(20)} == {"b"}
