"""The readout head: one prompt a question, read at its last token, in transformers' own rendering."""

import functools
import itertools
import os
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path as FilePath
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, TokenizersBackend, decision

from conf.body import Body
from conf.errors import InputError
from modeling.folder.source import Source
from modeling.kinds.decision.pictures import Shown
from modeling.kinds.decision.request import MAX_OPTIONS, Question, Request, check_length
from modeling.kinds.decision.spans import Branch
from modeling.kinds.request import RequestError
from modeling.network.backbone import Backbone, Hidden
from modeling.network.head import Head
from modeling.private.transformers_api import label_token_ids, published_decision_configs
from modeling.tree.packing import Path

OPTIONS_FIRST = FilePath(__file__).with_name("options_first.jinja")


@dataclass(frozen=True)
class ReadoutPrompt:
    path: Path  # up to the token that is read
    type: str
    rows: tuple[int, ...]  # of the output layer, one for each option in the request's order

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    all_paths = paths


def load_decision_config(
    source: Source, tokenizer: TokenizersBackend, options_first: bool = False
) -> decision.DecisionConfig:
    """Returns the model's own prompt, labels and temperatures. Any chat model gets transformers' defaults.

    `options_first` gives our other prompt to a model that has none of its own.
    """
    folder = source.folder_with("decision.json")
    published = None if (folder / "decision.json").exists() else published_decision_configs(folder)[1]
    config = published or decision.DecisionConfig.from_pretrained(folder)
    if config.adapter:
        raise InputError(f"{source.base} keeps an adapter in a subfolder: merge it into the weights first.")
    if options_first and not (published or config.chat_template):
        words = {"noul": ["Yes", "No"], **dict.fromkeys(("choice", "score"), _letter_labels(tokenizer))}
        labels = {kind: _after_a_space(tokenizer, own) for kind, own in words.items()}
        config = decision.DecisionConfig(labels, chat_template=OPTIONS_FIRST.read_text(encoding="utf-8"))
    if not (config.chat_template or tokenizer.chat_template):
        raise InputError(f"{source.base} has no chat template: pick a chat model, or train model.head=joint.")
    if "choice" not in config.labels:
        config.labels["choice"] = _letter_labels(tokenizer)
    return config


def _letter_labels(tokenizer: TokenizersBackend) -> list[str]:
    """Returns a to Z as in transformers, then the pairs of letters that are single tokens."""
    pairs = ["".join(pair) for pair in itertools.product(string.ascii_uppercase, repeat=2)]
    ids = tokenizer(pairs, add_special_tokens=False)["input_ids"]
    single = [
        pair for pair, tokens in zip(pairs, ids, strict=True) if tokens[1:] == [] and tokens != [tokenizer.unk_token_id]
    ]
    return [*string.ascii_uppercase, *single][:MAX_OPTIONS]


def _after_a_space(tokenizer: TokenizersBackend, labels: list[str]) -> list[str]:
    """Returns each label as it stands after a word, where that is one token too."""
    ids = tokenizer([f" {label}" for label in labels], add_special_tokens=False)["input_ids"]
    return [label if tokens[1:] else f" {label}" for label, tokens in zip(labels, ids, strict=True)]


class ReadoutEncoder:
    def __init__(
        self,
        tokenizer: TokenizersBackend,
        config: decision.DecisionConfig,
        model_config: PreTrainedConfig,
        max_positions: int,
    ) -> None:
        self._tokenizer, self._config, self._max_positions = tokenizer, config, max_positions
        self._offsets = model_config.offsets if model_config.model_type == "jev" else None
        self._label_ids = functools.cache(functools.partial(label_token_ids, tokenizer))
        self._render({"state": "", "questions": {"": {"type": "noul"}}})  # adds its marker tokens
        # transformers builds this dictionary anew for every request, which takes longer than all the rest.
        tokenizer.get_vocab = functools.cache(tokenizer.get_vocab)

    def _render(self, body: Body) -> list[Any]:
        return self._config.prepare_inputs(body, self._tokenizer)

    def __call__(self, request: Request, shown: Shown) -> tuple[list[ReadoutPrompt], Branch]:
        """Returns a prompt for each question, and where the first has the state."""
        prompts = []
        for name, question in request.questions.items():  # one at a time: no question may affect another
            prompt = self._prompt(request.state, name, question)
            prompts.append(replace(prompt, path=shown.expand(prompt.path)))
            check_length(name, len(prompts[-1].path), self._max_positions)
        path, bare = prompts[0].path, self._prompt("", *next(iter(request.questions.items()))).path
        start = min(len(os.path.commonprefix([path, bare])), len(path) - 1)  # noqa: RUF071
        after = len(os.path.commonprefix([path[:start:-1], bare[::-1]]))  # noqa: RUF071
        return prompts, Branch(path, start, len(path) - after)

    def _prompt(self, state: object, name: str, question: Question) -> ReadoutPrompt:
        try:
            [(inputs, [rendered])] = self._render(Request(state, {name: question}).to_json())
            rows = dict(zip(rendered.options, self._rows(rendered), strict=True))
        except ValueError as error:
            raise RequestError(("questions", name), f"does not suit this model: {error}") from None
        path = tuple(inputs["input_ids"][0, : inputs["marks"][-1]].tolist())
        return ReadoutPrompt(path, question.type, tuple(rows[option] for option in question.criteria))

    def _rows(self, rendered: Any) -> Sequence[int]:
        if self._offsets is None:
            return self._label_ids(tuple(rendered.labels))
        return range(start := self._offsets[rendered.type], start + len(rendered.options))


class ReadoutHead(nn.Module):
    """Reads the label rows of the model's own, frozen output layer, in FP32."""

    def __init__(self, hf_model: PreTrainedModel, config: decision.DecisionConfig) -> None:
        super().__init__()
        self.config = config
        is_jev = hf_model.config.model_type == "jev"
        self._softcap = getattr(hf_model.config, "softcap", None) if is_jev else None
        self._head = None if is_jev or (head := Head(hf_model)).is_bare else head
        # In a list, since they are frozen and not ours to store.
        self._others = self._head.others if self._head else []
        # Not parameters: only a few rows are ever read, and the matrix may be tied or stay on the CPU.
        layer = hf_model.proj if is_jev else hf_model.get_output_embeddings()
        if not isinstance(layer, nn.Linear):
            raise InputError("The readout head needs a dense output layer: merge any adapter on it first.")
        self._weight = layer.weight.detach()
        self._bias = torch.zeros(len(self._weight)) if layer.bias is None else layer.bias.detach()
        self.register_buffer("precision", torch.empty(0), persistent=False)  # follows `.to(dtype)`

    def forward(self, backbone: Backbone, prompts: Sequence[ReadoutPrompt]) -> tuple[Tensor, Hidden]:
        """Returns the logits [prompts, most options], padded with -inf, and the states of the prompts' paths."""
        hidden = backbone([prompt.path for prompt in prompts])
        rows = nn.utils.rnn.pad_sequence([torch.tensor(p.rows) for p in prompts], True, padding_value=-1)
        labels, index = rows.clamp(min=0).unique(return_inverse=True)
        like = self.get_buffer("precision")
        with backbone.backend.autocast(False):
            states = hidden.states[[row[-1] for row in hidden.rows]].to(like)
            weight, bias = self._weight[labels].to(like), self._bias[labels].to(like)
            for other in self._others:
                other.to(like)

            def layer(x: Tensor) -> Tensor:
                return nn.functional.linear(x.to(like), weight, bias)

            logits = self._head.logits(states, layer) if self._head else layer(states)
            if self._softcap:
                logits = self._softcap * torch.tanh(logits / self._softcap)
            temperatures = like.new_tensor([self.config.temperature.get(p.type, 1.0) for p in prompts])
            logits = logits.gather(1, index.to(like.device)) / temperatures[:, None]
        return logits.masked_fill(rows.to(like.device) < 0, -torch.inf), hidden

    def rescale(self, temperature: float) -> float:
        """Divides the logits from now on, and returns by what."""
        kinds = decision.Question.questions_types
        scaled = {kind: self.config.temperature.get(kind, 1.0) * temperature for kind in kinds}
        self.config = replace(self.config, temperature=scaled)
        return temperature

    def save(self, folder: FilePath) -> None:
        self.config.save_pretrained(folder)
