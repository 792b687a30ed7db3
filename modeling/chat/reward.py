"""Reward models: any sequence classifier gives a conversation one score. They are served beside a chat model."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from conf.errors import InputError
from conf.schema import ChatSettings, EngineSettings
from modeling import adapter
from modeling.agreement import Agreement
from modeling.backends.base import Backend
from modeling.chat.render import BREAK, Renderer
from modeling.chat.request import Messages, parse_messages, sample_request
from modeling.language import LanguageKind
from modeling.network import is_classifier, load_config, load_weights, prepare
from modeling.source import ADAPTER_CONFIG, Source
from modeling.tree.backbone import Backbone
from modeling.tree.packing import Path


@dataclass(frozen=True)
class Encoded:
    path: Path

    @property
    def tokens(self) -> int:
        return len(self.path)


class RewardModel(nn.Module):
    def __init__(self, stock: Any, backbone: Backbone | None, source: Source, settings: ChatSettings) -> None:
        """A decoder reads all replies to a prompt as one tree, through its `backbone`. An encoder has none."""
        super().__init__()
        self._stock, self.backbone = [stock], backbone  # in a list, so that its parameters have one name each
        self.score = stock.score if backbone else stock
        self.renderer = Renderer(source, settings.reward_template, classifier=True)
        longest = min(self.renderer.max_positions, self.renderer.tokenizer.model_max_length)
        self._window = min(longest, settings.reward_tokens or longest)
        self._label = _label(stock.config, settings.reward_label)

    @property
    def stock(self) -> Any:
        return self._stock[0]

    def encode(self, body: dict[str, Any]) -> Encoded:
        reply = {"role": "assistant", "content": body.get("metadata", {}).get("reply", "")}
        return Encoded(self.path([*parse_messages(body.get("messages")), reply]))

    def path(self, messages: Messages) -> Path:
        """The end of the conversation, as far back as the window reaches."""
        text, tokenizer = self.renderer.text(messages, open_reply=False), self.renderer.tokenizer
        if not self.backbone:  # its own tokenizer knows which tokens stand around a text
            tokenizer.truncation_side = "left"
            options = {"truncation": True, "max_length": self._window, "split_special_tokens": True}
            return tuple(tokenizer(text.replace(BREAK, ""), **options)["input_ids"])
        path = self.renderer.tokens(text)[-self._window :] or (tokenizer.eos_token_id,)
        while path[1:] and path[-1] == self.stock.config.pad_token_id:  # transformers reads the last other token
            path = path[:-1]
        return path

    def forward(self, paths: Sequence[Path], apart: bool = False) -> Tensor:
        """The one output, or the log-odds of the good label."""
        if self.backbone:
            hidden = self.backbone(paths, apart)
            with self.backbone.backend.autocast(False):
                logits = self.score(hidden.states[[row[-1] for row in hidden.rows]].float())
        else:
            logits = torch.cat([self.score(torch.tensor([path], device=self.stock.device)).logits for path in paths])
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return logits[:, self._label] - logits[:, others].logsumexp(1) if others else logits[:, 0]

    @torch.no_grad()
    def rate(self, conversations: Sequence[Messages]) -> list[float]:
        return self([self.path(messages) for messages in conversations]).tolist()

    @torch.no_grad()
    def outputs(self, batch: Sequence[Encoded]) -> list[Tensor]:
        """The chances of winning and of losing against a score of zero."""
        scores = self([encoded.path for encoded in batch]).cpu()
        return list(torch.stack([scores, -scores], 1).sigmoid())

    def run(self, batch: Sequence[Encoded]) -> list[dict[str, Any]]:
        return [{"score": chances[0].logit().item()} for chances in self.outputs(batch)]


def _label(config: Any, wanted: str | None) -> int:
    labels = {str(name).casefold(): index for index, name in config.id2label.items()}
    if wanted is not None and wanted.casefold() not in labels:
        raise InputError(f"chat.reward_label={wanted} is not valid: use one of {', '.join(labels)}.")
    return config.num_labels - 1 if wanted is None else labels[wanted.casefold()]


def check_reward(source: Source, settings: ChatSettings) -> None:
    """Without loading its weights."""
    config = load_config(source, classifier=True)
    task = source.adapter and json.loads((source.adapter / ADAPTER_CONFIG).read_bytes()).get("task_type")
    if not (is_classifier(config) or task == "SEQ_CLS"):
        raise InputError(f"{source.base} is no reward model: name a sequence classifier, or a run of `reward`.")
    _label(config, settings.reward_label)


def load_reward(source: Source, engine: EngineSettings, settings: ChatSettings, backend: Backend) -> RewardModel:
    check_reward(source, settings)
    stock = load_weights(source, classifier=True)
    if not hasattr(stock, "score"):
        if source.adapter:
            adapter.attach(stock, source.adapter)
        return RewardModel(stock.to(backend.device, torch.float32), None, source, settings)
    stock.score.to(backend.device, torch.float32)
    network = prepare(stock, source.adapter, backend, replace(engine, prefix_cache_mb=0))
    return RewardModel(stock, network.backbone, source, settings)


class RewardKind(LanguageKind):
    markers = ()
    fidelity = Agreement

    def ask_about(self, text: str, index: int) -> dict[str, Any]:
        return sample_request([{"role": "user", "content": "Tell me something."}], text)

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> RewardModel:
        return load_reward(source, engine, ChatSettings(), backend)

    def stored(self, source: Source) -> Any:
        return load_weights(source, classifier=True)

    def calibration(
        self, source: Source, stock: Any, dense: Any, batches: Iterable[list[Any]], backend: Backend
    ) -> Callable[[], object]:
        raise InputError("A reward model is not quantised: it is stored as it is, with the chat model that names it.")
