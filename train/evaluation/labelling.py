"""How a kind of model answers the rows of a file."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Generic, TypeVar

from conf.body import Body
from conf.schema import Settings
from modeling.folder.source import Source
from modeling.kinds.base import EncodedT
from modeling.kinds.chat.pieces import ChatPiece
from modeling.kinds.chat.request import ChatRequest
from modeling.kinds.decision.encoder import Encoded as EncodedDecision
from modeling.kinds.decision.request import DecisionReply, chosen
from modeling.kinds.decision.trained import Trained
from modeling.tree.packing import Path
from train.data import chats, decisions
from train.data.records import Record
from train.data.tables import column_key

DIGITS = 6
Answers = dict[str, object]  # the cells that a row gains, by column
ReplyT = TypeVar("ReplyT")


class Labeller(ABC, Generic[EncodedT, ReplyT]):
    """Needs no weights."""

    columns: Collection[str]  # by which a table's header is recognised
    text_column: str = "text"  # for a text that comes without a row

    @abstractmethod
    def request(self, record: Record, number: int) -> Body:
        """Raises InputError for a row that asks nothing."""

    @abstractmethod
    def answers(self, reply: ReplyT) -> Answers: ...

    @abstractmethod
    def path(self, encoded: EncodedT) -> Path:
        """Returns what to sort requests by, so that those which begin alike are computed together."""


class DecisionLabeller(Labeller[EncodedDecision, DecisionReply]):
    def __init__(self, source: Source, settings: Settings) -> None:
        self._trained, self._given = Trained.of(source.folder), settings.data.text_column
        self.text_column = self._given or self.text_column
        named = filter(None, (self._given, self._trained.text_column))
        self.columns = *map(column_key, named), *decisions.TEXT_COLUMNS, *decisions.PICTURE_COLUMNS, "questions"

    def request(self, record: Record, number: int) -> Body:
        if record.given("questions"):
            return decisions.request_in(record).to_json()
        if not self._trained.questions:
            raise record.error("it has no `questions`, and the model was trained on no fixed ones")
        own = self._trained.text_column if column_key(self._trained.text_column or "") in record.fields else None
        state = decisions.state_in(record, self._given or own, [*map(column_key, self._trained.questions)])
        return {"state": state, "assets": decisions.pictures_in(record)}

    def answers(self, reply: DecisionReply) -> Answers:
        cells: Answers = {}
        for name, answer in reply.answers.items():
            option, probability = chosen(answer)
            value = {"noul": lambda text: text == "true", "choice": str, "score": int}[answer["type"]](option)
            cells |= {name: value, f"{name}_probability": round(probability, DIGITS)}
        if marks := [answer["x_needs_review"] for answer in reply.answers.values() if "x_needs_review" in answer]:
            cells.setdefault("needs_review", any(marks))
        if reply.x_novelty is not None:
            cells.setdefault("novelty", round(reply.x_novelty, DIGITS))
        if warnings := [answer["x_warning"] for answer in reply.answers.values() if "x_warning" in answer]:
            cells.setdefault("warning", " ".join(warnings))
        return cells

    def path(self, encoded: EncodedDecision) -> Path:
        return encoded.state.path


class ChatLabeller(Labeller[ChatRequest, ChatPiece]):
    def __init__(self, source: Source, settings: Settings) -> None:
        self._column, self._seed = settings.data.text_column, settings.train.seed
        self.text_column = self._column or "prompt"
        self.columns = *map(column_key, filter(None, [self._column])), *chats.COLUMNS

    def request(self, record: Record, number: int) -> Body:
        """Seeds each row by its number, so that a resumed job samples what an unbroken one would."""
        return chats.request_in(record, self._column) | {"seed": self._seed + number}

    def answers(self, reply: ChatPiece) -> Answers:
        [choice] = reply.choices
        cells: Answers = {"reply": choice.text, "finish_reason": choice.finish_reason}
        if choice.thoughts:
            cells["reasoning"] = choice.thoughts
        if choice.calls:
            cells["tool_calls"] = [
                {"name": call.name, "arguments": json.loads(call.arguments)} for call in choice.calls
            ]
        return cells

    def path(self, encoded: ChatRequest) -> Path:
        return encoded.prompt
