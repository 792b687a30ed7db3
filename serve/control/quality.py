"""The quality gate: scores a newcomer and its incumbent on the same labelled rows, each on its own replicas."""

import json
from collections.abc import Collection, Sequence

import numpy as np

from conf.errors import CheckError, OutageError
from modeling.folder import gate_rows
from modeling.folder.gate_rows import GateRow
from registry.artifacts import MANIFEST, Artifacts
from registry.figures import QualityFigures
from registry.submission import Submission
from serve.control import applications
from serve.policy.quality import judge_quality

ROWS_AT_ONCE = 8  # few, since the incumbent's live requests wait behind them


def gate(
    artifacts: Artifacts, newcomer: Submission, incumbent: Submission | None, obstacle: str = ""
) -> QualityFigures:
    """Returns the verdict. With an `obstacle`, the incumbent is not asked."""
    settings, theirs = newcomer.settings.quality, list[float | None]()
    rows = gate_rows.parse_rows(artifacts.read_if_there(newcomer.id, gate_rows.ROWS))
    if incumbent and not obstacle:
        rows = rows or gate_rows.parse_rows(artifacts.read_if_there(incumbent.id, gate_rows.ROWS))
        obstacle = _unknown_training(artifacts, newcomer, incumbent)
    obstacle = obstacle if rows else "there are no labelled rows: set quality.data"
    is_compared = incumbent is not None and settings.max_drop is not None and not obstacle
    seen = _trained_on(artifacts, newcomer, rows)
    if incumbent and is_compared:
        unfair = seen | _trained_on(artifacts, incumbent, rows)
        try:
            theirs = _scores(incumbent, rows, unfair)
        except OutageError:
            raise
        except CheckError as error:
            obstacle = f"it could not be scored ({error})"
        if settings.min is None:
            seen = unfair
    scores = _scores(newcomer, rows, seen) if is_compared or settings.min is not None else []
    measure = rows[0]["measure"] if rows else ""
    return judge_quality(settings, measure, scores, incumbent.id if incumbent else None, theirs, obstacle)


def _unknown_training(artifacts: Artifacts, newcomer: Submission, incumbent: Submission) -> str:
    """Says if one of them came from a run that kept no keys, and so may have learned the other's rows by heart.

    Rows that the user names are taken to be new to both, and so are any rows to a model from another tool.
    """
    for submission in () if newcomer.settings.quality.data else (newcomer, incumbent):
        is_from_a_run = json.loads(artifacts.read_if_there(submission.id, MANIFEST) or "{}").get("data_hash")
        if is_from_a_run and artifacts.read_if_there(submission.id, gate_rows.TRAINED_ON) is None:
            return f"the run of {submission.id} did not record which rows it trained on: set quality.data"
    return ""


def _trained_on(artifacts: Artifacts, submission: Submission, rows: Sequence[GateRow]) -> set[int]:
    keys = np.array([row["key"] for row in rows], np.uint64)
    known = gate_rows.parse_keys(artifacts.read_if_there(submission.id, gate_rows.TRAINED_ON))
    return set(keys[np.isin(keys, known)].tolist())


def _scores(submission: Submission, rows: Sequence[GateRow], left_out: Collection[int]) -> list[float | None]:
    fair = [row for row in rows if row["key"] not in left_out]
    chunks = (fair[start : start + ROWS_AT_ONCE] for start in range(0, len(fair), ROWS_AT_ONCE))
    scores = (score for chunk in chunks for score in applications.score(submission, chunk))
    return [None if row["key"] in left_out else next(scores) for row in rows]
