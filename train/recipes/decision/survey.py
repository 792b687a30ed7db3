"""What the training rows ask, found in one pass before the first step."""

from collections import Counter
from dataclasses import dataclass

from modeling.kinds.decision.joint import probe_name
from modeling.kinds.decision.request import MAX_QUESTIONS, Question, QuestionBody
from modeling.kinds.decision.trained import Trained
from train.data.decisions import DecisionRow
from train.data.staging import Rows

MAX_PROBES = 4096
USUAL = 50  # rows with one set of options are enough to learn each option's letter by heart


@dataclass(frozen=True)
class Survey:
    trained: Trained
    probes: list[str]  # the commonest yes/no questions
    usual_options: set[int]  # the `options_key` of each choice that many rows offer
    has_varied_options: bool  # most choices offer others


def options_key(body: QuestionBody) -> int:
    return hash(tuple(body["criteria"]))


def survey(rows: Rows[DecisionRow]) -> Survey:
    fixed: dict[str, QuestionBody | None] = {}  # by id; None once two rows differ
    uses, probes, choices = Counter[str](), Counter[str](), Counter[int]()
    for row in (row for batch in rows.batches(256) for row in batch):
        for name, body in row["input"]["questions"].items():
            if name in fixed or len(fixed) <= MAX_QUESTIONS:
                fixed[name] = body if fixed.get(name, body) == body else None
                uses[name] += 1
            if body["type"] == "choice":
                choices[options_key(body)] += 1
            elif (probe := probe_name(Question(body["type"], body["instructions"], {}))) is not None:
                probes[probe] += 1
    questions = {name: body for name, body in fixed.items() if body and uses[name] >= min(2, len(rows))}
    questions = questions if len(fixed) <= MAX_QUESTIONS else {}
    usual = {key for key, count in choices.items() if count >= min(USUAL, max(2, len(rows) / 10))}
    return Survey(
        Trained(questions, has_one_question=len(fixed) == len(questions) == len(choices) == 1),
        [name for name, _ in probes.most_common(MAX_PROBES)],
        usual,
        has_varied_options=2 * sum(choices[key] for key in usual) < choices.total(),
    )
