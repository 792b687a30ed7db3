"""Turns a request into tokens, the same in training and in serving. It needs no weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from conf.body import Body
from conf.errors import InputError
from modeling.families.encoders import is_encoder
from modeling.families.table import max_positions
from modeling.folder.source import Source
from modeling.kinds.decision import clef, joint, readout
from modeling.kinds.decision.clef_prompt import ClefEncoder, ClefPrompt
from modeling.kinds.decision.passages import PassageEncoder
from modeling.kinds.decision.pictures import PictureReader, Shown
from modeling.kinds.decision.request import MAX_REQUEST_TOKENS, Request, parse_request
from modeling.kinds.decision.spans import Branch
from modeling.kinds.decision.trained import Reworded, Trained
from modeling.kinds.request import RequestError, TooLongError
from modeling.network.loading import load_config, load_tokenizer
from modeling.network.vision import Picture
from modeling.tree.packing import tree_size

Prompt = joint.JointPrompt | readout.ReadoutPrompt | ClefPrompt  # each head has its own


@dataclass(frozen=True)
class NewHead:
    """Describes a head that is about to be trained."""

    name: str
    trained: Trained = field(default_factory=Trained)
    probes: Sequence[str] | None = None  # as `JointHead` takes them
    options_first: bool = False  # as `load_decision_config` takes it

    @classmethod
    def on(cls, base: Source, name: str) -> "NewHead":
        return cls("clef" if name == "joint" and stored_head(base) == "clef" else name)


@dataclass(frozen=True)
class Encoded:
    request: Request
    asked: list[Reworded]  # its questions, as the model reads them
    prompts: list[Prompt]
    state: Branch  # in the first prompt
    anchor: joint.JointPrompt | None  # a trained question under the state, whatever the request asks
    pictures: list[Picture]
    tokens: int  # what a batch pays for it


def stored_head(source: Source) -> str:
    """Clef's head and our `joint` one have a file of the same name. Only Clef's has a config beside it."""
    for name, file in (("clef", clef.CONFIG), ("joint", joint.FILE), ("readout", "decision.json")):
        if (source.folder / file).exists():
            return name
    return "clef" if (source.weights / clef.CONFIG).exists() else "readout"


class Encoder:
    def __init__(self, source: Source, new: NewHead | None = None) -> None:
        self.head, self.trained = (new.name, new.trained) if new else (stored_head(source), Trained.of(source.folder))
        tokenizer, config = load_tokenizer(source), load_config(source)
        positions = max_positions(config.get_text_config(), MAX_REQUEST_TOKENS)
        self._show = PictureReader(source, config, tokenizer)
        self._prompts: Callable[[Request, Shown], tuple[Sequence[Prompt], Branch]]
        if is_encoder(config):
            if self.head != "joint":
                raise InputError(f"{source.base} is an encoder, which only answers once trained with model.head=joint.")
            self._prompts = PassageEncoder(tokenizer, positions)
        elif self.head == "readout":
            self.config = readout.load_decision_config(source, tokenizer, bool(new and new.options_first))
            try:
                self._prompts = readout.ReadoutEncoder(tokenizer, self.config, config, positions)
            except ValueError as error:
                raise InputError(f"The decision template of {source.base} does not render: {error}") from None
        else:
            self._prompts = (joint.JointEncoder if self.head == "joint" else ClefEncoder)(tokenizer, positions)

    def __call__(self, body: Body) -> Encoded:
        request = parse_request(body)
        if not (request := replace(request, questions=request.questions or self.trained.parsed)).questions:
            raise RequestError(("questions",), "must be given, since this model was trained on no fixed ones")
        asked = {name: self.trained.reworded(name, question) for name, question in request.questions.items()}
        read, shown = self._show(replace(request, questions={name: one.question for name, one in asked.items()}))
        prompts, state = self._prompts(read, shown)
        if (total := tree_size([path for p in prompts for path in p.all_paths])) > MAX_REQUEST_TOKENS:
            problem = f"need {total:,} tokens together, and the limit is {MAX_REQUEST_TOKENS:,}: send fewer"
            raise TooLongError(("questions",), problem)
        tokens = tree_size([path for p in prompts for path in p.paths])
        return Encoded(request, list(asked.values()), list(prompts), state, self._anchor(state), shown.pictures, tokens)

    def _anchor(self, state: Branch) -> joint.JointPrompt | None:
        """What a tuned model makes of its richest question tells topics apart far better than the state's own mean."""
        if not (isinstance(self._prompts, joint.JointEncoder) and self.trained.parsed):
            return None
        return self._prompts.anchor(state, max(self.trained.parsed.values(), key=lambda q: len(q.criteria)))
