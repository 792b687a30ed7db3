"""The `chat` kind, as the pipeline and the quantiser see it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch
from transformers import PreTrainedModel

from conf.body import Body
from conf.schema import ChatSettings, EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.backends.placement import Footprint
from modeling.families.table import loop_count
from modeling.folder.source import Source
from modeling.kinds.agreement import Agreement
from modeling.kinds.chat.defaults import GenerationConfig
from modeling.kinds.chat.distance import ChatDistance
from modeling.kinds.chat.loading import REWARD, load_chat, stored_reward
from modeling.kinds.chat.measures import MEASURES
from modeling.kinds.chat.model import ChatModel
from modeling.kinds.chat.render import Renderer
from modeling.kinds.chat.request import ChatRequest, sample_request
from modeling.kinds.chat.reward import RewardKind, check_reward
from modeling.kinds.chat.shared import SharedBase, check_shareable
from modeling.kinds.language import LanguageKind, plain_paths, without_blocks
from modeling.kinds.proof import prove_folder


@dataclass(frozen=True)
class TokenAgreement(Agreement):
    """Compares next tokens. Many of them are near ties, so the gate is looser."""

    default_gate: ClassVar = 0.7, 0.3


class ChatKind(LanguageKind[ChatModel, ChatRequest]):
    markers = ()
    engines = "seatrial", "vllm"
    fidelity = TokenAgreement
    fidelity_samples = 64
    measures = MEASURES

    def subject(self, body: Body) -> object:
        return body["messages"]

    def request_about(self, text: str, index: int) -> Body:
        opening, _, rest = text.partition(". ")
        return sample_request([{"role": "user", "content": f"Go on from here: {opening}."}], rest)

    def as_plain_text(self, source: Source, dense: ChatModel, texts: Sequence[str]) -> Iterable[ChatRequest]:
        return (ChatRequest(path, max_tokens=1) for path in plain_paths(source, texts))

    def load(self, source: Source, engine: EngineSettings, backend: Backend) -> ChatModel:
        return load_chat(source, engine, ChatSettings(), backend)

    def serve(self, source: Source, settings: Settings, backend: Backend) -> ChatModel:
        if settings.chat.share_base and not source.is_plain:
            return SharedBase(settings.engine, backend).adapt(source, settings)
        return load_chat(source, settings.engine, settings.chat, backend, stored_reward(source, settings, backend))

    def distance(self, source: Source, settings: Settings) -> ChatDistance:
        return ChatDistance(source, settings.chat.template)

    def write_rest(self, source: Source, hf_model: PreTrainedModel, to: Path) -> None:
        super().write_rest(source, hf_model, to)
        GenerationConfig(source).write(Renderer(source), to)

    def footprint(self, source: Source) -> Footprint:
        return replace(super().footprint(source), cache_setting="chat.cache_mb")

    def companions(self, settings: Settings, open_model: Callable[[str], Source]) -> Callable[[Path], None]:
        if not settings.chat.reward:
            return super().companions(settings, open_model)
        check_reward(reward := open_model(settings.chat.reward), settings.chat)
        kind = RewardKind()

        def add(folder: Path) -> None:
            distance = kind.distance(reward, settings)
            kind.write(reward, kind.dense(reward), {}, folder / REWARD)
            prove_folder(kind, folder / REWARD, distance, settings)

        return add

    def shares_base(self, source: Source, settings: Settings) -> bool:
        if settings.chat.share_base:
            check_shareable(source)
        return settings.chat.share_base

    def shared_base(self, engine: EngineSettings, backend: Backend) -> SharedBase:
        return SharedBase(engine, backend)

    def calibration(
        self,
        source: Source,
        hf_model: PreTrainedModel,
        dense: ChatModel,
        batches: Iterable[Sequence[ChatRequest]],
        backend: Backend,
    ) -> Callable[[], object]:
        backbone = without_blocks(hf_model, backend).backbone
        trees = [[request.reference or request.prompt for request in batch] for batch in batches]
        if loop_count(hf_model.config) > 1:  # with its blocks off, a loop starts where the dense one did
            with torch.no_grad():
                ends = iter([x[None] for paths in trees for x in dense.backbone(paths, loops=True).states.unbind(1)])
            backbone.decoder.norm.register_forward_hook(lambda *_: next(ends))
        return lambda: [backbone(paths) for paths in trees]
