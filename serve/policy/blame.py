"""Whether slowness is a submission's own, or comes from its load or from a cause that others share.

Both questions are answered against a submission's baseline: its latencies in the fastest check that it has passed.
"""

import re
import statistics
from collections.abc import Sequence
from dataclasses import replace

from conf.schema import SloSettings
from load_tests.report import Report, Sample, summarise
from registry.submission import Submission
from serve.policy.health import Attempt, Fate
from serve.policy.verdicts import Outcome, judge

BUSY_SHARE = 0.25  # of the time; live traffic that would take so much of it at the baseline's speed delays others
BURST_REQUESTS = 6  # as does a queue of so many, again at that speed
NOTICEABLE = 1.5  # a smaller slowdown is noise
UNANSWERED = re.compile("^HTTP (429|503)|^no readable reply")  # how a check records a request that got no answer


def baseline_ms(submission: Submission) -> dict[str, float]:
    """Returns the baseline's percentiles. A submission from before they were kept has those of its last check."""
    check = submission.figures.get("stress")
    return submission.figures.get("baseline_ms") or (check["percentiles_ms"] if check else {})


def is_crowded(submission: Submission, attempts: Sequence[Attempt], seconds: float) -> bool:
    """Returns whether the live requests of these `seconds` would have queued even at the baseline's speed.

    The queue that it really had says nothing, since a slow submission has a long one under any traffic.
    """
    live = [attempt for attempt in attempts if not attempt.is_check and attempt.fate != Fate.INVALID]
    if not live or "p50" not in (baseline := baseline_ms(submission)):
        return False
    service_s = baseline["p50"] / 1000 * _relative_size(attempts) / submission.settings.serve.replica_range[0]
    if len(live) * service_s >= BUSY_SHARE * seconds:
        return True
    free_at = 0.0
    for arrived in sorted(attempt.time for attempt in live):
        if (free_at := max(free_at, arrived) + service_s) - arrived > (BURST_REQUESTS - 0.5) * service_s:
            return True
    return False


def _relative_size(attempts: Sequence[Attempt]) -> float:
    """Returns how many times as long as a check's the live prompts or replies are, or 1 if they are no longer."""
    answered = [attempt for attempt in attempts if attempt.fate == Fate.ANSWERED]
    live, checks = (
        [(a.input_tokens, a.output_tokens) for a in answered if a.is_check == is_check] for is_check in (False, True)
    )
    if not (live and checks):
        return 1
    live_sizes, check_sizes = (map(statistics.fmean, zip(*side, strict=True)) for side in (live, checks))
    return max([1, *(size / usual for size, usual in zip(live_sizes, check_sizes, strict=True) if usual)])


def is_broken(samples: Sequence[Sample], slo: SloSettings) -> bool:
    """Returns whether too many replies were errors of the model's or wrong, which no load explains."""
    replies = [sample for sample in samples if not (sample.error and UNANSWERED.search(sample.error))]
    return judge(summarise(replies), SloSettings(p95_ms=None, error_rate=slo.error_rate)).outcome == Outcome.FAIL


def slowdown(submission: Submission, report: Report) -> float:
    """Returns how many times slower than its baseline the submission was in `report`, or 1 if hardly at all."""
    baseline, found = baseline_ms(submission), report.percentiles_ms
    ratio = max((found[key] / baseline[key] for key in ("p50", "p95") if baseline.get(key) and key in found), default=1)
    return ratio if ratio >= NOTICEABLE else 1


def sped_up(samples: Sequence[Sample], factor: float) -> list[Sample]:
    """Returns the samples as they would have been without a slowdown by `factor`."""

    def faster(ms: float | None) -> float | None:
        return ms and ms / factor

    return [
        replace(s, latency_ms=s.latency_ms / factor, ttft_ms=faster(s.ttft_ms), itl_ms=faster(s.itl_ms))
        for s in samples
    ]
