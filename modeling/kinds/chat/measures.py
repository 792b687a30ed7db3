"""How the quality gate scores a chat model on a labelled row. `rl` rewards its replies by the same matches."""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Protocol

from modeling.kinds.base import Measure
from modeling.kinds.chat.pieces import ChatPiece
from modeling.kinds.chat.render import Renderer, Turn
from modeling.kinds.chat.request import ChatBody, Messages

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")


def last_number(text: object) -> Decimal | None:
    numbers = NUMBER.findall(str(text))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


MATCHES: dict[str, Callable[[object], object]] = {"exact": lambda text: str(text).strip(), "numeric": last_number}


class Scorer(Protocol):
    renderer: Renderer

    def log_likelihood(self, turn: Turn) -> float: ...


def _likelihood(model: Scorer, body: ChatBody, reply: Messages) -> float:
    """Returns e to the minus loss for each byte of the last message, so that models with other tokenizers compare."""
    turn = model.renderer.using(body.get("template")).turn([*body["messages"], *reply])
    text = reply[-1]["content"] + "".join(map(json.dumps, reply[-1].get("tool_calls", [])))
    return math.exp(model.log_likelihood(turn) / (len(text.encode()) + 1))


def _preference(model: Scorer, body: ChatBody, sides: list[Messages]) -> float:
    """Returns 1 if the chosen side is likelier than the rejected one. Tuning on pairs may make both less likely."""
    chosen, rejected = (_likelihood(model, body, side) for side in sides)
    return 0.5 if chosen == rejected else float(chosen > rejected)


def _matches(read: Callable[[object], object], reply: ChatPiece, answer: object) -> float:
    return float(read(reply.choices[0].text) == read(answer))


MEASURES = {
    "likelihood": Measure(of_model=_likelihood),
    "preference accuracy": Measure(of_model=_preference),
    **{f"{name} reward": Measure(of_reply=partial(_matches, read)) for name, read in MATCHES.items()},
}
