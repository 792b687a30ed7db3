"""The one prompt in which a Clef model reads the state and all questions. Each piece is tokenised by itself."""

import json
from dataclasses import dataclass

from transformers import TokenizersBackend

from modeling.kinds.decision.pictures import Shown
from modeling.kinds.decision.request import Question, Request
from modeling.kinds.decision.spans import Branch
from modeling.kinds.request import TooLongError
from modeling.tree.packing import Path

MAX_TOKENS = 16384
# The weights were trained on these exact texts.
OPENING = (
    "<|im_start|>system\nRead the complete state and schema. Decide every field jointly. Each answer must be exactly "
    "one of that field's allowed options.<|im_end|>\n<|im_start|>user\nSTATE:\n"
)
CLOSING = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
SIDES = {
    "true": "The proposition is true or the answer is yes.",
    "false": "The proposition is false or the answer is no.",
}


@dataclass(frozen=True)
class Field:
    """Says where a question stands in the prompt."""

    type: str
    instructions: range
    options: tuple[range, ...]  # in the request's order


@dataclass(frozen=True)
class ClefPrompt:
    path: Path
    fields: tuple[Field, ...]

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    all_paths = paths


def _text(value: object) -> str:
    return (
        value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    )


class ClefEncoder:
    def __init__(self, tokenizer: TokenizersBackend, max_positions: int) -> None:
        self._tokenizer, self._most = tokenizer, min(MAX_TOKENS, max_positions)
        self._opening, self._closing = (tokenizer.encode(text, add_special_tokens=False) for text in (OPENING, CLOSING))

    def __call__(self, request: Request, shown: Shown) -> tuple[list[ClefPrompt], Branch]:
        """Returns the prompt, and where it has the state. All pictures stand before the state's text."""
        tokens, state = list(self._opening), _text(request.state)
        if shown.tokens:
            tokens += shown.expand(tuple(shown.tokens))
            self._add(tokens, "\n")
            for marker in self._tokenizer.convert_ids_to_tokens(list(shown.tokens)):
                state = state.replace(marker, "")
        stop = self._add(tokens, state).stop
        self._add(tokens, "\n\nSCHEMA FIELDS:\n")
        fields = tuple(self._field(tokens, number, *item) for number, item in enumerate(request.questions.items(), 1))
        path = (*tokens, *self._closing)
        return [ClefPrompt(path, fields)], Branch(path, min(len(self._opening), stop - 1), stop)

    def _field(self, tokens: list[int], number: int, name: str, question: Question) -> Field:
        self._add(tokens, f"\nFIELD {number}\nID: {name}\nTYPE: {question.type}\nINSTRUCTION: ")
        instructions = self._add(tokens, _text(name if question.instructions in (None, "") else question.instructions))
        self._add(tokens, "\nALLOWED OPTIONS:\n")
        spans = {}
        for place, option in enumerate(
            sorted(question.criteria) if question.type == "choice" else question.criteria, 1
        ):
            if (description := question.criteria[option]) is None and question.type == "noul":
                description = SIDES[option]
            self._add(tokens, f"OPTION {place}: ")
            described = {} if description is None else {"description": description}
            spans[option] = self._add(tokens, _text({"option_id": option} | described))
            self._add(tokens, "\n")
        self._add(tokens, "END FIELD\n")
        return Field(question.type, instructions, tuple(spans[option] for option in question.criteria))

    def _add(self, tokens: list[int], text: str) -> range:
        start = len(tokens)
        tokens += self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        if len(tokens) + len(self._closing) > self._most:
            problem = f"need more than {self._most:,} tokens with the state, which is this model's limit: shorten them"
            raise TooLongError(("questions",), problem)
        return range(start, len(tokens))
