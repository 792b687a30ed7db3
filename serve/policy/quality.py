"""The quality gate's verdict, from the scores of a newcomer and its incumbent on the same rows."""

import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit

from conf.schema import QualitySettings
from registry.figures import QualityFigures
from serve.policy.verdicts import Outcome

MIN_PAIRS = 5
# A newcomer is refused once a paired t-test is this sure that it is worse at all, and this sure that it is worse by
# more than `quality.max_drop`. The first protects equally good models on few rows.
SURE_OF_A_DROP, SURE_OF_ITS_SIZE = 0.975, 0.9
NOT_COMPARED = "not compared"

Scores = Sequence[float | None]  # None for a row that was left out


def is_worse(drops: Sequence[float], max_drop: float) -> bool:
    """`drops` holds the incumbent's score less the newcomer's, for each row."""
    mean, error = statistics.fmean(drops), statistics.stdev(drops) / math.sqrt(len(drops))
    any_drop, its_size = (mean - stdtrit(len(drops) - 1, sure) * error for sure in (SURE_OF_A_DROP, SURE_OF_ITS_SIZE))
    return bool(any_drop > 0 and its_size > max_drop)


def judge_quality(
    settings: QualitySettings, measure: str, scores: Scores, incumbent: str | None, theirs: Scores, obstacle: str
) -> QualityFigures:
    """`theirs` are the incumbent's scores, and `obstacle` says why there are none or too few, if that is known."""
    own = [score for score in scores if score is not None]
    figures = QualityFigures(verdict=NOT_COMPARED, reason="")
    if own:
        figures.update({"measure": measure, "rows": len(own), "score": statistics.fmean(own)})
    if settings.min is not None:
        if not own:
            reason = f"quality.min={settings.min:g} needs labelled rows that it was not trained on: set quality.data"
            return figures | {"verdict": Outcome.FAIL, "reason": reason}
        is_low, found = figures["score"] < settings.min, f"its {measure} of {figures['score']:.3f} on {len(own)} rows"
        figures["reason"] = f"{found} {'is below' if is_low else 'reaches'} quality.min={settings.min:g}"
        figures["verdict"] = Outcome.FAIL if is_low else Outcome.PASS
    if figures["verdict"] == Outcome.FAIL or settings.max_drop is None or not incumbent:
        return figures | {"reason": figures["reason"] or obstacle}

    pairs = [(a, b) for a, b in zip(scores, theirs, strict=False) if a is not None and b is not None]
    if len(pairs) < MIN_PAIRS:
        why = obstacle or f"only {len(pairs)} rows are new to both, and it takes {MIN_PAIRS}"
        reason = f"there is no fair comparison with {incumbent}, since {why}"
        return figures | {"incumbent": incumbent, "reason": "; ".join(filter(None, [figures["reason"], reason]))}
    mine, its = map(statistics.fmean, zip(*pairs, strict=True))
    worse = is_worse([b - a for a, b in pairs], settings.max_drop)
    limit = f"{'worse' if worse else 'not worse'} beyond doubt by more than quality.max_drop={settings.max_drop:g}"
    reason = f"its {measure} is {mine:.3f} against {its:.3f} for {incumbent} on {len(pairs)} rows, which is {limit}"
    figures.update({"rows": len(pairs), "score": mine, "incumbent": incumbent, "incumbent_score": its})
    return figures | {"verdict": Outcome.FAIL if worse else Outcome.PASS, "reason": reason}
