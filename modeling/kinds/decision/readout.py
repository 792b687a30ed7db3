"""The readout head: one prompt a question, read at its last token, in transformers' own rendering."""

import functools
import itertools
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
from modeling.kinds.decision.request import MAX_OPTIONS, Request, check_length
from modeling.kinds.request import RequestError
from modeling.network.backbone import Backbone
from modeling.network.head import Head
from modeling.private.transformers_api import label_token_ids, published_decision_configs
from modeling.tree.packing import Path


@dataclass(frozen=True)
class ReadoutPrompt:
    path: Path  # up to the token that is read
    type: str
    rows: tuple[int, ...]  # of the output layer, one for each option in the request's order

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    all_paths = paths


def load_decision_config(source: Source, tokenizer: TokenizersBackend) -> decision.DecisionConfig:
    """Returns the model's own prompt, labels and temperatures. Any chat model gets transformers' defaults."""
    folder = source.folder_with("decision.json")
    published = None if (folder / "decision.json").exists() else published_decision_configs(folder)[1]
    config = published or decision.DecisionConfig.from_pretrained(folder)
    if config.adapter:
        raise InputError(f"{source.base} keeps an adapter in a subfolder: merge it into the weights first.")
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

    def __call__(self, request: Request) -> list[ReadoutPrompt]:
        prompts = []
        for name, question in request.questions.items():  # one at a time: no question may affect another
            try:
                [(inputs, [rendered])] = self._render(Request(request.state, {name: question}).to_json())
                rows = dict(zip(rendered.options, self._rows(rendered), strict=True))
            except ValueError as error:
                raise RequestError(("questions", name), f"does not suit this model: {error}") from None
            path = tuple(inputs["input_ids"][0, : inputs["marks"][-1]].tolist())
            check_length(name, len(path), self._max_positions)
            prompts.append(ReadoutPrompt(path, question.type, tuple(rows[option] for option in question.criteria)))
        return prompts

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

    def forward(self, backbone: Backbone, prompts: Sequence[ReadoutPrompt]) -> Tensor:
        """Returns the logits [prompts, most options], padded with -inf."""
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
        return logits.masked_fill(rows.to(like.device) < 0, -torch.inf)

    def rescale(self, temperature: float) -> None:
        kinds = decision.Question.questions_types
        scaled = {kind: self.config.temperature.get(kind, 1.0) * temperature for kind in kinds}
        self.config = replace(self.config, temperature=scaled)

    def save(self, folder: FilePath) -> None:
        self.config.save_pretrained(folder)
