"""A System One request, checked, and the answers that probabilities give. No tensors here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from modeling.request import RequestError, TooLongError

MAX_QUESTIONS = 128
MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_PATH_TOKENS = 8192  # a state and one question
MAX_REQUEST_TOKENS = 32768  # with each shared prefix counted once
MAX_CHARACTERS = 16 * MAX_PATH_TOKENS  # of one text: refused before it is tokenised


@dataclass(frozen=True)
class Question:
    type: str  # noul, choice or score
    instructions: Any
    criteria: dict[str, Any]  # option -> description. A noul's are true and false; a score's 0, 1, ...

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        by_option = dict(zip(self.criteria, probabilities, strict=True))
        if self.type == "noul":
            return {"type": "noul", "noul": by_option["true"]}
        count = len(probabilities)
        best = max(range(count), key=probabilities.__getitem__)
        if self.type == "choice":
            doubt = (1 - probabilities[best]) / (1 - 1 / count) if count > 1 else 0
            verdict: dict[str, Any] = {"choice": list(by_option)[best]}
        else:
            spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
            doubt = sum(p * abs(level - best) for level, p in enumerate(probabilities)) / (spread or 1)
            verdict = {
                "score": sum(level * p for level, p in enumerate(probabilities)),
                "legend": self.criteria,
            }
        return {"type": self.type, **verdict, "confidence": max(0.0, 1 - doubt), "probabilities": by_option}

    def wire(self) -> dict[str, Any]:
        """As a request holds it, without the fields that the protocol does not know."""
        criteria = list(self.criteria.values()) if self.type == "score" else self.criteria
        return {"type": self.type, "instructions": self.instructions, "criteria": criteria}


@dataclass(frozen=True)
class Request:
    state: Any
    questions: dict[str, Question]

    def wire(self) -> dict[str, Any]:
        return {"state": self.state, "questions": {name: q.wire() for name, q in self.questions.items()}}


def as_text(content: Any) -> str:
    return content if isinstance(content, str) else "" if content is None else json.dumps(content, ensure_ascii=False)


def parse_request(body: dict[str, Any]) -> Request:
    if body.get("assets"):
        raise RequestError(("assets",), "cannot be read: this model takes text only")
    return Request(_content(body.get("state"), ("state",), required=True), parse_questions(body.get("questions")))


def parse_questions(questions: Any) -> dict[str, Question]:
    if not isinstance(questions, dict) or not 1 <= len(questions) <= MAX_QUESTIONS:
        raise RequestError(("questions",), f"must be an object with 1 to {MAX_QUESTIONS} questions")
    return {name: _question(question, ("questions", name)) for name, question in questions.items()}


def _question(body: Any, at: tuple[str, ...]) -> Question:
    kind = body.get("type") if isinstance(body, dict) else None
    if kind not in ("noul", "choice", "score"):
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


def _content(value: Any, at: tuple[str, ...], required: bool = False) -> Any:
    if not isinstance(value, str | dict | list) and (required or value is not None):
        raise RequestError(at, "must be a string, an object or an array")
    if len(as_text(value)) > MAX_CHARACTERS:
        raise TooLongError(at, f"is longer than {MAX_CHARACTERS:,} characters: shorten it")
    return value


def check_length(question: str, tokens: int, max_positions: int) -> None:
    if tokens > (limit := min(MAX_PATH_TOKENS, max_positions)):
        problem = f"needs {tokens:,} tokens with its state or options, and the limit is {limit:,}: shorten them"
        raise TooLongError(("questions", question), problem)
