"""OpenAI's route for decisions. It is put into the shape of System One, and its answers out of it."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal, cast

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr, field_validator

from conf.body import Body
from modeling.kinds.decision.request import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS, Answer, DecisionReply, as_text
from modeling.kinds.request import RequestError, TooLongError
from serve.gateway.kinds.base import Exchange
from serve.gateway.kinds.decision import DecisionRequest
from serve.gateway.kinds.decision_input import Content, ImagePart, Input, content_of, state_of
from serve.gateway.wire import ApiError, InvalidError, Json


class Asked(BaseModel):
    instructions: Content
    name: str | None = None

    @field_validator("instructions")
    @classmethod
    def _without_pictures(cls, parts: Content) -> Content:
        if any(isinstance(part, ImagePart) for part in parts):
            raise ValueError("may hold no picture: put it in the input")
        return parts


class Predicate(Asked):
    type: Literal["predicate"]


class Option(BaseModel):
    value: StrictStr | StrictBool
    description: str | None = None


class Choice(Asked):
    type: Literal["choice"]
    choices: list[Option] = Field(min_length=2, max_length=MAX_OPTIONS)

    @field_validator("choices")
    @classmethod
    def _each_once(cls, choices: list[Option]) -> list[Option]:
        if len({choice.value for choice in choices}) < len(choices):
            raise ValueError("must each have a value of its own")
        return choices

    @property
    def criteria(self) -> dict[str, str | None]:
        """Spells a boolean as JSON does. If a string has the same text, all strings are put in quotes."""
        names = [as_text(choice.value) for choice in self.choices]
        if len(set(names)) < len(names):
            names = [json.dumps(choice.value, ensure_ascii=False) for choice in self.choices]
        return {name: choice.description for name, choice in zip(names, self.choices, strict=True)}


class Level(BaseModel):
    label: str
    description: str | None = None


class Score(Asked):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=1, max_length=MAX_LEVELS)

    @property
    def criteria(self) -> list[str]:
        return [": ".join(filter(None, (level.label, level.description))) for level in self.levels]


Question = Annotated[Predicate | Choice | Score, Field(discriminator="type")]


class OpenAiDecisionRequest(DecisionRequest):
    model_config = ConfigDict(extra="forbid")  # what is not supported is refused by name
    route = "/v1/decisions"
    operation = "create_decision"
    description = "An answer with its probabilities to each question about an input."
    input: Input
    questions: Annotated[list[Question], Field(min_length=1, max_length=MAX_QUESTIONS)] | None = Field(
        None, description="Unset: those of the model's training."
    )
    prompt_cache_key: str | None = Field(None, description="It changes nothing: all clients share the cache.")
    prompt_cache_options: dict[str, object] | None = Field(None, description="They change nothing.")
    safety_identifier: str | None = None

    @property
    def _by_id(self) -> dict[str, Question]:
        """Gives each question its name as its id, which a Clef model reads. Names may be missing, and may repeat."""
        questions: dict[str, Question] = {}
        for number, question in enumerate(self.questions or (), 1):
            name = question.name or f"question_{number}"
            while name in questions:
                name += f"_{number}"
            questions[name] = question
        return questions

    def body(self) -> Body:
        assets: dict[str, str] = {}
        questions = {name: _in_system_one(question) for name, question in self._by_id.items()}
        return self.checked({"state": state_of(self.input, assets), "questions": questions or None, "assets": assets})

    def refusal(self, error: RequestError) -> ApiError:
        field, *inner = error.location
        if field == "questions" and inner and inner[0] in (names := list(self._by_id)):
            at: tuple[str, ...] = ("questions", str(names.index(inner[0])))
        else:
            at = ("input",) if field in ("state", "assets") else error.location
        subject = "a picture of the input" if field == "assets" else ".".join(at)
        refusal = InvalidError((at, f"{subject} {error.problem}"))
        refusal.error_type = "context_length_exceeded" if isinstance(error, TooLongError) else refusal.error_type
        return refusal

    async def respond(self, exchange: Exchange, headers: dict[str, str]) -> Response:
        reply, asked = cast(DecisionReply, await exchange.answer.whole()), self._by_id
        answers = [_in_openai(name, answer, asked.get(name)) for name, answer in reply.answers.items()]
        usage = {
            "input_tokens": reply.counts.input,
            "input_tokens_details": {"cached_tokens": reply.counts.cached, "cache_write_tokens": reply.counts.stored},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.counts.input,
        }
        return Json(exchange.envelope | reply.to_json() | {"answers": answers, "usage": usage}, headers=headers)


def _in_system_one(question: Question) -> dict[str, object]:
    instructions = content_of(question.instructions, {})
    if isinstance(question, Predicate):
        return {"type": "noul", "instructions": instructions}
    return {"type": question.type, "instructions": instructions, "criteria": question.criteria}


def _in_openai(name: str, answer: Answer, asked: Question | None) -> dict[str, object]:
    """`asked` is None for a question of the model's own."""
    common = {"name": asked.name if asked else name} | {key: x for key, x in answer.items() if key.startswith("x_")}
    if answer["type"] == "noul":
        return {"type": "predicate", "probability": answer["noul"]} | common
    options, chances = list(answer["probabilities"]), answer["probabilities"].values()
    common |= {"type": answer["type"], "confidence": answer["confidence"]}
    if answer["type"] == "choice":
        values: Sequence[object] = [choice.value for choice in asked.choices] if isinstance(asked, Choice) else options
        listed = [{"value": value, "probability": p} for value, p in zip(values, chances, strict=True)]
        return common | {"choice": values[options.index(answer["choice"])], "probabilities": listed}
    labels = [x.label for x in asked.levels] if isinstance(asked, Score) else map(as_text, answer["legend"].values())
    levels = enumerate(zip(labels, chances, strict=True))
    listed = [{"value": level, "label": label, "probability": p} for level, (label, p) in levels]
    return common | {"score": answer["score"], "probabilities": listed}
