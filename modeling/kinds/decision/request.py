"""A decision request in the shape of System One, checked, and the answers that probabilities give. No tensors here."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from conf.body import Body
from modeling.kinds.decision.assets import Asset, parse_assets
from modeling.kinds.request import Piece, RequestError, TooLongError

MAX_QUESTIONS = 400
MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_PATH_TOKENS = 8192  # a state and one question
MAX_REQUEST_TOKENS = 65536  # with each shared prefix counted once
MAX_CHARACTERS = 16 * MAX_PATH_TOKENS  # of one text: refused before it is tokenised
MAX_REQUEST_CHARACTERS = 16 * MAX_REQUEST_TOKENS


class QuestionBody(TypedDict):
    type: str
    instructions: object
    criteria: Mapping[str, object] | Sequence[object]


class DecisionBody(TypedDict):
    """Holds a request as JSON holds it. A state, an instruction or a description is a string, an object or an array."""

    state: object
    questions: dict[str, QuestionBody]  # a request may leave them out, for those that the model was trained on
    assets: NotRequired[dict[str, Asset]]  # pictures, by the name that stands for each in the texts


class Answer(TypedDict, total=False):
    """A yes/no question, which the protocol calls a `noul`, has only its `type` and its `noul`."""

    type: str
    noul: float  # the probability of yes
    choice: str
    score: float  # the mean level
    legend: Mapping[str, object]
    confidence: float  # 0 for an even guess, and 1 for certainty
    probabilities: dict[str, float]
    x_yes: bool  # where a threshold was fitted for the question
    x_needs_review: bool
    x_warning: str


@dataclass(frozen=True)
class DecisionReply(Piece):
    answers: dict[str, Answer]
    usage: dict[str, int]
    x_novelty: float | None = None  # above 1, the state is unlike those of training

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in super().to_json().items() if value is not None}


def chosen(answer: Answer) -> tuple[str, float]:
    """Returns the option that the answer picks, and its probability."""
    if answer["type"] == "noul":
        is_yes = answer.get("x_yes", answer["noul"] >= 0.5)
        return ("true", answer["noul"]) if is_yes else ("false", 1 - answer["noul"])
    return max(answer["probabilities"].items(), key=lambda item: item[1])


@dataclass(frozen=True)
class Question:
    type: str  # noul, choice or score
    instructions: object
    criteria: dict[str, object]  # option -> description. A noul's are true and false; a score's 0, 1, ...

    def answer(self, probabilities: Sequence[float]) -> Answer:
        by_option = dict(zip(self.criteria, probabilities, strict=True))
        if self.type == "noul":
            return {"type": "noul", "noul": by_option["true"]}
        count = len(probabilities)
        best = max(range(count), key=probabilities.__getitem__)
        if self.type == "choice":
            doubt = (1 - probabilities[best]) / (1 - 1 / count) if count > 1 else 0
            verdict: Answer = {"choice": list(by_option)[best]}
        else:
            spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
            doubt = sum(p * abs(level - best) for level, p in enumerate(probabilities)) / (spread or 1)
            verdict = {
                "score": sum(level * p for level, p in enumerate(probabilities)),
                "legend": self.criteria,
            }
        return {"type": self.type, **verdict, "confidence": max(0.0, 1 - doubt), "probabilities": by_option}

    def to_json(self) -> QuestionBody:
        """Returns the question as a request holds it, without the fields that the protocol does not know."""
        criteria = list(self.criteria.values()) if self.type == "score" else self.criteria
        return {"type": self.type, "instructions": self.instructions, "criteria": criteria}


@dataclass(frozen=True)
class Request:
    state: object
    questions: dict[str, Question]
    assets: dict[str, Asset] = field(default_factory=dict)

    def to_json(self) -> DecisionBody:
        body: DecisionBody = {"state": self.state, "questions": {n: q.to_json() for n, q in self.questions.items()}}
        if self.assets:
            body["assets"] = self.assets
        return body


def as_text(content: object) -> str:
    if content is None:
        return ""
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def parse_request(body: Body) -> Request:
    """A body that leaves its questions out gives a request with none."""
    state = _content(body.get("state"), ("state",), required=True)
    questions = {} if body.get("questions") is None else parse_questions(body["questions"])
    return Request(state, questions, parse_assets(body.get("assets")))


def parse_questions(questions: object) -> dict[str, Question]:
    if not isinstance(questions, dict) or not 1 <= len(questions) <= MAX_QUESTIONS:
        raise RequestError(("questions",), f"must be an object with 1 to {MAX_QUESTIONS} questions")
    if len(as_text(questions)) > MAX_REQUEST_CHARACTERS:
        raise TooLongError(
            ("questions",), f"are longer than {MAX_REQUEST_CHARACTERS:,} characters together: send fewer"
        )
    return {name: _question(question, ("questions", name)) for name, question in questions.items()}


def _question(body: object, at: tuple[str, ...]) -> Question:
    if not isinstance(body, dict) or (kind := body.get("type")) not in ("noul", "choice", "score"):
        raise RequestError((*at, "type"), "must be noul, choice or score")
    criteria, where = body.get("criteria"), (*at, "criteria")
    if kind == "noul":
        if not isinstance(criteria, dict | None):
            raise RequestError(where, "must be an object that describes true, false or both")
        criteria = {side: (criteria or {}).get(side) for side in ("true", "false")}
    elif kind == "score":
        if not isinstance(criteria, list) or not 1 <= len(criteria) <= MAX_LEVELS:
            raise RequestError(where, f"must be a list of 1 to {MAX_LEVELS} levels")
        criteria = {str(level): description for level, description in enumerate(criteria)}
    elif not isinstance(criteria, dict) or not 1 <= len(criteria) <= MAX_OPTIONS:
        raise RequestError(where, f"must be an object with 1 to {MAX_OPTIONS} options")
    for option, description in criteria.items():
        _content(option, where)
        _content(description, (*where, option), required=kind == "score")
    return Question(kind, _content(body.get("instructions"), (*at, "instructions")), criteria)


def _content(value: object, at: tuple[str, ...], required: bool = False) -> object:
    if not isinstance(value, str | dict | list) and (required or value is not None):
        raise RequestError(at, "must be a string, an object or an array")
    if len(as_text(value)) > MAX_CHARACTERS:
        raise TooLongError(at, f"is longer than {MAX_CHARACTERS:,} characters: shorten it")
    return value


def check_length(question: str, tokens: int, max_positions: int) -> None:
    if tokens > (limit := min(MAX_PATH_TOKENS, max_positions)):
        problem = f"needs {tokens:,} tokens with its state or options, and the limit is {limit:,}: shorten them"
        raise TooLongError(("questions", question), problem)
