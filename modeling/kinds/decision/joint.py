"""The joint head: scores each option's own vector against the vector of the state and the question."""

import functools
import json
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path as FilePath

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import TokenizersBackend

from modeling.kinds.decision.pictures import Shown
from modeling.kinds.decision.request import Question, Request, as_text, check_length
from modeling.kinds.decision.spans import Branch, pool
from modeling.network.backbone import Backbone, Hidden
from modeling.tree.packing import Path

FILE = "joint_head.safetensors"
SHARPNESS = 20.0  # turns a cosine into a logit
HASHED_PROBES = 512  # in a head of format 1, whose yes/no questions find their vectors by a hash
NOUL_WORDS = {"true": "yes", "false": "no"}
SHORT_TEXT = 512  # characters; the tokens of shorter texts are remembered


@dataclass(frozen=True)
class JointPrompt:
    state: Branch
    question: Branch  # under the state
    options: tuple[Branch, ...]  # under a second copy of the question, which does not see the state
    probe: str | None  # the name of a yes/no question's own vector

    @property
    def paths(self) -> list[Path]:
        """Returns the paths that a request computes once its options are cached."""
        return [self.question.path]

    @property
    def all_paths(self) -> list[Path]:
        return [self.question.path, *(option.path for option in self.options)]


class JointEncoder:
    def __init__(self, tokenizer: TokenizersBackend, max_positions: int) -> None:
        self._tokenizer, self._max_positions = tokenizer, max_positions
        self._remembered = functools.lru_cache(maxsize=16384)(self._tokenize)
        # Models pour attention into the first token, so it is one that nothing is read from.
        start = () if tokenizer.bos_token_id is None else (tokenizer.bos_token_id,)
        self._root = start + self._tokenize("Text:")

    def _tokenize(self, text: str) -> Path:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def _under(self, parent: Path, text: str) -> Branch:
        path = parent + (self._remembered if len(text) < SHORT_TEXT else self._tokenize)(text)
        return Branch(path, min(len(parent), len(path) - 1), len(path))

    def __call__(self, request: Request, shown: Shown) -> tuple[list[JointPrompt], Branch]:
        """Returns a prompt for each question, and where the first has the state."""
        state = self._state(as_text(request.state))
        state = Branch(path := shown.expand(state.path), state.start, len(path))
        prompts = []
        for name, question in request.questions.items():
            prompts.append(prompt := self._prompt(state, question))
            check_length(name, max(map(len, prompt.all_paths)), self._max_positions)
        return prompts, state

    def _state(self, text: str) -> Branch:
        return self._under(self._root, f" {text}")

    def _prompt(self, state: Branch, question: Question) -> JointPrompt:
        asking = f"\n{as_text(question.instructions)}:"
        alone = self._under(self._root, asking).path
        options = tuple(self._under(alone, f" {text}") for text in option_texts(question))
        return JointPrompt(state, self._under(state.path, asking), options, probe_name(question))

    def anchor(self, state: Branch, question: Question) -> JointPrompt:
        """Returns the prompt of a question that nobody asked, and which is therefore cut where it does not fit."""
        prompt = self._prompt(state, question)
        path = prompt.question.path[: self._max_positions]
        return replace(prompt, question=Branch(path, min(prompt.question.start, len(path) - 1), len(path)))


def probe_name(question: Question) -> str | None:
    return as_text(question.instructions).casefold() if question.type == "noul" else None


def option_texts(question: Question) -> list[str]:
    texts = []
    for option, description in question.criteria.items():
        name = {"noul": NOUL_WORDS.get(option), "choice": option.replace("_", " "), "score": None}[question.type]
        texts.append(": ".join(filter(None, [name, as_text(description)])))
    # Options that differ only in underscores must not become one text.
    if len(set(texts)) == len(texts):
        return texts
    return [f"{text} ({option})" for text, option in zip(texts, question.criteria, strict=True)]


class JointHead(nn.Module):
    """Always FP32. The options are centred on their mean, so their order cannot change an answer."""

    temperature: Tensor

    def __init__(self, hidden: int, probes: Sequence[str] | None, option_cache: int = 0) -> None:
        """`probes` names the yes/no questions that get a vector each. None is for a head of format 1."""
        super().__init__()
        self.query = nn.Linear(2 * hidden, hidden)
        nn.init.zeros_(self.query.weight)
        nn.init.zeros_(self.query.bias)
        # "Yes" and "no" have much the same vectors under any question, so they alone tell questions apart only
        # slowly. Each yes/no question also reads the state with a vector of its own, which is zero until trained.
        self.probes = nn.Parameter(torch.zeros(HASHED_PROBES if probes is None else max(1, len(probes)), hidden))
        self._probes = None if probes is None else {name: index for index, name in enumerate(probes)}
        self.register_buffer("temperature", torch.ones(()))
        self._cache: OrderedDict[Branch, Tensor] = OrderedDict()
        self._cache_size = option_cache

    def forward(self, backbone: Backbone, prompts: Sequence[JointPrompt]) -> tuple[Tensor, Hidden]:
        """Returns the logits [prompts, most options], padded with -inf, and the states of the prompts' paths."""
        option_sets: dict[tuple[Branch, ...], list[int]] = {}  # -> the prompts that offer it
        for index, prompt in enumerate(prompts):
            option_sets.setdefault(prompt.options, []).append(index)
        wanted = dict.fromkeys(option for options in option_sets for option in options)
        vectors = {option: self._cache[option] for option in wanted if option in self._cache}
        missing = [option for option in wanted if option not in vectors]

        # A recurrent model keeps its state where a path ends, for later questions about the same text.
        texts = list(dict.fromkeys(prompt.state for prompt in prompts)) if backbone.recurrent and backbone.cache else []
        hidden = backbone([branch.path for branch in (*(prompt.question for prompt in prompts), *missing, *texts)])
        asked, offered = hidden.rows[: len(prompts)], hidden.rows[len(prompts) :][: len(missing)]
        spans = [
            *(row[p.state.start : p.state.stop] for p, row in zip(prompts, asked, strict=True)),
            *(row[p.question.start :] for p, row in zip(prompts, asked, strict=True)),
            *(row[option.start :] for option, row in zip(missing, offered, strict=True)),
        ]
        with backbone.backend.autocast(False):
            states = hidden.states.to(self.query.weight.dtype)
            state, question, options = pool(states, spans).split([len(prompts), len(prompts), len(missing)])
            vectors |= zip(missing, options, strict=True)
            self._remember(vectors)
            queries = functional.normalize(state + question + self.query(torch.cat([state, question], -1)))
            logits = queries.new_full((len(prompts), max(map(len, option_sets))), -torch.inf)
            for option_set, indices in option_sets.items():
                keys = torch.stack([vectors[option] for option in option_set])
                scores = queries[indices] @ functional.normalize(keys - keys.mean(0), eps=1e-4).T
                logits[indices, : len(option_set)] = scores
            probes = torch.tensor([self._probe(prompt.probe) for prompt in prompts], device=state.device)
            probe_scores = (functional.embedding(probes.clamp(min=0), self.probes) * state).sum(-1)
            logits[:, 0] += torch.where(probes >= 0, probe_scores, 0)  # the first option is "true"
        return logits * float(SHARPNESS / self.temperature), hidden

    def _probe(self, name: str | None) -> int:
        if name is not None and self._probes is None:
            return zlib.crc32(f"\n{name}:".encode()) % HASHED_PROBES
        return -1 if name is None or not self._probes else self._probes.get(name, -1)

    def _remember(self, vectors: dict[Branch, Tensor]) -> None:
        if not self._cache_size:
            return
        for option, vector in vectors.items():
            if option not in self._cache:
                self._cache[option] = vector.clone()  # a view would keep its whole batch alive
            self._cache.move_to_end(option)
        while len(self._cache) > self._cache_size:
            self._cache.popitem(last=False)

    def rescale(self, temperature: float) -> float:
        """Divides the logits from now on, and returns by what."""
        self.temperature *= temperature
        return temperature

    @classmethod
    def load(cls, folder: FilePath, hidden: int, option_cache: int) -> "JointHead":
        with safe_open(folder / FILE, "pt") as file:
            head = cls(hidden, json.loads((file.metadata() or {}).get("probes", "null")), option_cache)
        head.load_state_dict(load_file(folder / FILE))
        return head

    def save(self, folder: FilePath) -> None:
        metadata = None if self._probes is None else {"probes": json.dumps(list(self._probes))}
        save_file(self.state_dict(), folder / FILE, metadata)
