"""Reward models: any sequence classifier gives a conversation one score. They are served beside a chat model."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from conf.body import Body
from conf.errors import InputError
from conf.schema import ChatSettings, EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.folder.source import ADAPTER_CONFIG, Source, locate, open_source
from modeling.kinds.agreement import Agreement
from modeling.kinds.base import Distance
from modeling.kinds.chat.render import BREAK, Renderer
from modeling.kinds.chat.request import ChatBody, Message, Messages, TemplateVariables, parse_messages, sample_request
from modeling.kinds.language import LanguageKind
from modeling.kinds.request import Piece
from modeling.network import adapter
from modeling.network.backbone import Backbone
from modeling.network.loading import is_classifier, load_config, load_weights, prepare
from modeling.network.reference import reference_of
from modeling.tree.packing import Path


@dataclass(frozen=True)
class Encoded:
    path: Path

    @property
    def tokens(self) -> int:
        return len(self.path)


@dataclass(frozen=True)
class RewardReply(Piece):
    score: float


class RewardModel(nn.Module):
    def __init__(
        self, hf_model: PreTrainedModel, backbone: Backbone | None, source: Source, settings: ChatSettings
    ) -> None:
        """A decoder reads all replies to a prompt as one tree, through its `backbone`. An encoder has none."""
        super().__init__()
        self._hf_model, self.backbone = [hf_model], backbone  # in a list, so that its parameters have one name each
        self.score = hf_model.score if backbone else hf_model
        self.renderer = Renderer(source, settings.reward_template, classifier=True)
        longest = min(self.renderer.max_positions, self.renderer.tokenizer.model_max_length)
        self._window = min(longest, settings.reward_tokens or longest)
        self._label = _label(hf_model.config, settings.reward_label)

    @property
    def hf_model(self) -> PreTrainedModel:
        return self._hf_model[0]

    def encode(self, body: Body) -> Encoded:
        known = cast(ChatBody, body).get("metadata", {}).get("reply", "")
        reply: Message = {"role": "assistant", "content": known}
        return Encoded(self.path([*parse_messages(body.get("messages")), reply]))

    def path(self, messages: Messages, variables: TemplateVariables | None = None) -> Path:
        """Returns the end of the conversation, as far back as the window reaches."""
        text, tokenizer = self.renderer.using(variables).text(messages, open_reply=False), self.renderer.tokenizer
        if not self.backbone:  # its own tokenizer knows which tokens stand around a text
            tokenizer.truncation_side = "left"
            options = {"truncation": True, "max_length": self._window, "split_special_tokens": True}
            return tuple(tokenizer(text.replace(BREAK, ""), **options)["input_ids"])
        path = self.renderer.tokens(text)[-self._window :] or (tokenizer.eos_token_id,)
        while path[1:] and path[-1] == self.hf_model.config.pad_token_id:  # transformers reads the last other token
            path = path[:-1]
        return path

    def forward(self, paths: Sequence[Path], unshared: bool = False) -> Tensor:
        """Returns the one output, or the log-odds of the good label."""
        logits = self.logits(paths, unshared)
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return logits[:, self._label] - logits[:, others].logsumexp(1) if others else logits[:, 0]

    def logits(self, paths: Sequence[Path], unshared: bool = False) -> Tensor:
        if not self.backbone:
            return torch.cat([self.score(torch.tensor([path], device=self.hf_model.device)).logits for path in paths])
        hidden = self.backbone(paths, unshared)
        with self.backbone.backend.autocast(False):
            return self.score(hidden.states[[row[-1] for row in hidden.rows]].float())

    @torch.no_grad()
    def rate(self, conversations: Sequence[Messages]) -> list[float]:
        return self([self.path(messages) for messages in conversations]).tolist()

    @torch.no_grad()
    def outputs(self, batch: Sequence[Encoded]) -> list[Tensor]:
        """Returns the chances of winning and of losing against a score of zero."""
        scores = self([encoded.path for encoded in batch]).cpu()
        return list(torch.stack([scores, -scores], 1).sigmoid())

    def run(self, batch: Sequence[Encoded]) -> list[RewardReply]:
        return [RewardReply(chances[0].logit().item()) for chances in self.outputs(batch)]


def _label(config: PreTrainedConfig, wanted: str | None) -> int:
    labels = {str(name).casefold(): index for index, name in config.id2label.items()}
    if wanted is not None and wanted.casefold() not in labels:
        raise InputError(f"chat.reward_label={wanted} is not valid: use one of {', '.join(labels)}.")
    return config.num_labels - 1 if wanted is None else labels[wanted.casefold()]


def check_reward(source: Source, settings: ChatSettings) -> None:
    """Refuses a model that is no reward model, without loading its weights."""
    config = load_config(source, classifier=True)
    task = source.adapter and json.loads((source.adapter / ADAPTER_CONFIG).read_bytes()).get("task_type")
    if not (is_classifier(config) or task == "SEQ_CLS"):
        raise InputError(f"{source.base} is no reward model: name a sequence classifier, or a run of `reward`.")
    _label(config, settings.reward_label)


def with_located_reward(settings: Settings) -> Settings:
    """Checks `chat.reward` before anything slow, and names it so that a process in another folder finds it."""
    if not (name := settings.chat.reward) or "://" in name:
        return settings
    check_reward(open_source(name), settings.chat)
    return settings.with_values({"chat.reward": locate(name)})


def load_reward(source: Source, engine: EngineSettings, settings: ChatSettings, backend: Backend) -> RewardModel:
    check_reward(source, settings)
    hf_model = load_weights(source, classifier=True)
    if not hasattr(hf_model, "score"):
        if source.adapter:
            adapter.attach(hf_model, source.adapter)
        return RewardModel(hf_model.to(backend.device, torch.float32), None, source, settings)
    hf_model.score.to(backend.device, torch.float32)
    network = prepare(hf_model, source.adapter, backend, replace(engine, prefix_cache_mb=0), plain=source.is_plain)
    return RewardModel(hf_model, network.backbone, source, settings)


class RewardKind(LanguageKind[RewardModel, Encoded]):
    markers = ()
    fidelity = Agreement

    def request_about(self, text: str, index: int) -> Body:
        return sample_request([{"role": "user", "content": "Tell me something."}], text)

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> RewardModel:
        return load_reward(source, engine, ChatSettings(), backend)

    def distance(self, source: Source, settings: Settings) -> Distance:
        reference = reference_of(source, classifier=True)

        @torch.no_grad()
        def distance(model: RewardModel, served: bool) -> float:
            expected = torch.stack(reference.logits)
            if not model.backbone:
                error = (model.logits(reference.paths).cpu() - expected).abs().max() / expected.abs().max().clamp(min=1)
                return error.item()
            states = reference.states_of(model.backbone)
            last = torch.stack([x[-1] for x in reference.states]).to(states[0].device)
            of_head = (model.score(last).cpu() - expected).abs().max() / expected.abs().max().clamp(min=1)
            return max(of_head.item(), reference.error(states, reference.states))

        return distance

    def stored(self, source: Source) -> PreTrainedModel:
        return load_weights(source, classifier=True)

    def calibration(
        self,
        source: Source,
        hf_model: PreTrainedModel,
        dense: RewardModel,
        batches: Iterable[Sequence[Encoded]],
        backend: Backend,
    ) -> Callable[[], object]:
        raise InputError("A reward model is not quantised: it is stored as it is, with the chat model that names it.")
