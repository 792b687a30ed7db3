"""What a model knows of its own training: its questions, and how sure an answer must be. No tensors here."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from conf.errors import InputError
from modeling.kinds.decision.request import Question, QuestionBody, as_text, parse_questions

FILE, MANIFEST = "trained_questions.json", "seatrial.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Reworded:
    """Holds a question as the model will read it."""

    question: Question
    order: list[int] | None = None  # for each of the request's options, its place here, if that differs
    warning: str | None = None


@dataclass(frozen=True)
class Trained:
    questions: dict[str, QuestionBody] = field(default_factory=dict)  # those that were the same in every row
    has_one_question: bool = False  # it is a choice, as a table's is, and the model has seen no other
    text_column: str | None = None
    thresholds: dict[str, float] = field(default_factory=dict)  # above which a yes/no question is answered with yes
    # Pairs of an accuracy on the held-out rows, and the least probability of an answer that gives it.
    cutoffs: list[list[float]] = field(default_factory=list)
    min_accuracy: float | None = None
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, content: Callable[[str], bytes | None]) -> "Trained":
        """`content` reads a file of a model folder. One of format 1 shows its questions only in its examples."""
        if stored := content(FILE):
            try:
                trained = json.loads(stored)
                if trained["format_version"] > FORMAT_VERSION:
                    raise InputError(f"{FILE} has format_version {trained['format_version']}: upgrade Seatrial.")
                return cls(**trained)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{FILE} is damaged ({error}): restore it from a good copy.") from None
        manifest = json.loads(content(MANIFEST) or b"{}")
        asked = [example["input"]["questions"] for example in manifest["examples"]] if manifest.get("data_hash") else []
        return cls(asked[0]) if asked and all(questions == asked[0] for questions in asked) else cls()

    @classmethod
    def of(cls, folder: Path) -> "Trained":
        return cls.read(lambda name: (folder / name).read_bytes() if (folder / name).exists() else None)

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(asdict(self), indent=1))

    @functools.cached_property
    def parsed(self) -> dict[str, Question]:
        return parse_questions(self.questions) if self.questions else {}

    @functools.cached_property
    def _by_wording(self) -> dict[tuple[str, str], str]:
        return {_wording(question): name for name, question in self.parsed.items()}

    def threshold(self, question: Question) -> float | None:
        return self.thresholds.get(self._by_wording.get(_wording(question), ""))

    def cutoff(self, accuracy: float) -> float:
        """Returns the least probability of an answer that needs no review. It is infinite if none is sure enough."""
        return min((probability for reached, probability in self.cutoffs if reached >= accuracy), default=math.inf)

    def reworded(self, name: str, question: Question) -> Reworded:
        """A model of one question reads that question's options in the words of its training. Others only warn."""
        if self.has_one_question and (in_own_words := _in_words_of(next(iter(self.parsed.values())), question)):
            return in_own_words
        if _wording(question) in self._by_wording:
            return Reworded(question)
        for trained_name, trained in self.parsed.items():
            has_its_options = question.type != "noul" and question.criteria == trained.criteria
            if question.type == trained.type and (name == trained_name or has_its_options):
                warning = (
                    f"The model was trained on the wording {_quoted(trained)}, and may be less accurate in another."
                )
                return Reworded(question, warning=warning)
        return Reworded(question)


def _wording(question: Question) -> tuple[str, str]:
    return question.type, as_text(question.instructions).casefold()


def _quoted(question: Question) -> str:
    return json.dumps(as_text(question.instructions), ensure_ascii=False)


def _plain(option: str) -> str:
    return " ".join(option.casefold().replace("_", " ").split())


def _in_words_of(trained: Question, asked: Question) -> Reworded | None:
    """Returns None unless most of the options that are asked about are the trained ones."""
    if asked == trained and list(asked.criteria) == list(trained.criteria):
        return Reworded(asked)
    spellings = {_plain(option): option for option in trained.criteria}
    names = [name if name in trained.criteria else spellings.get(_plain(name), name) for name in asked.criteria]
    known = [name for name in trained.criteria if name in names]
    if asked.type != "choice" or 2 * len(known) <= len(names) or len(set(names)) < len(names):
        return None
    described = dict(zip(names, asked.criteria.values(), strict=True))
    criteria = {name: trained.criteria[name] for name in known}
    criteria |= {name: description for name, description in described.items() if name not in criteria}
    warning = None
    if (asked.instructions or None) not in (None, trained.instructions) or described != criteria:
        warning = f"These are the options of the trained question {_quoted(trained)}, so that question was answered."
    places = {name: place for place, name in enumerate(criteria)}
    return Reworded(replace(trained, criteria=criteria), [places[name] for name in names], warning)
