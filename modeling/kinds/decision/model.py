"""The `decision` kind: a network, a head, and the way from a request to its answers."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from conf.errors import InputError
from conf.schema import EngineSettings
from modeling.folder.source import Source
from modeling.kinds.decision import clef
from modeling.kinds.decision.encoder import Encoded, Encoder, NewHead
from modeling.kinds.decision.joint import JointHead
from modeling.kinds.decision.novelty import Impressions, Novelty
from modeling.kinds.decision.readout import ReadoutHead
from modeling.kinds.decision.request import Answer, DecisionReply, Question, chosen
from modeling.kinds.decision.spans import pool
from modeling.kinds.decision.trained import Reworded
from modeling.kinds.request import TokenCounts
from modeling.network.loading import Network, load_config
from modeling.network.vision import Scene, load_tower
from modeling.tree.packing import tree_size


class Scores(NamedTuple):
    logits: Tensor  # [the questions of all requests, most options], padded with -inf
    impressions: Impressions  # of each request's state, by which its novelty is judged


class DecisionModel(nn.Module):
    def __init__(self, network: Network, source: Source, engine: EngineSettings, new: NewHead | None = None) -> None:
        super().__init__()
        self._network, self._source, self.backbone = network, source, network.backbone
        self.encode = Encoder(source, new)
        self.novelty = None if new else Novelty.load(source.folder)
        self.head = self._head(engine, new).to(self.backbone.device)
        self.review_below(self.encode.trained.min_accuracy)

    def _head(self, engine: EngineSettings, new: NewHead | None) -> JointHead | ReadoutHead | clef.ClefHead:
        if self.encode.head == "readout":
            return ReadoutHead(self.hf_model, self.encode.config)
        if self.encode.head == "clef":
            return clef.ClefHead.load(self._source.folder_with(clef.CONFIG), self.hf_model)
        hidden = self.backbone.decoder.config.hidden_size
        return (
            JointHead(hidden, new.probes) if new else JointHead.load(self._source.folder, hidden, engine.option_cache)
        )

    def review_below(self, accuracy: float | None) -> None:
        """From now on, marks the answers that are less sure than this accuracy needs."""
        if accuracy is not None and not self.encode.trained.cutoffs:
            raise InputError("decision.min_accuracy needs held-out figures, and this model has none: train it again.")
        self.cutoff = None if accuracy is None else self.encode.trained.cutoff(accuracy)

    @property
    def hf_model(self) -> PreTrainedModel:
        return self._network.hf_model

    @functools.cached_property
    def _tower(self) -> PreTrainedModel:
        """Loads the vision encoder for the first picture. It is frozen, and no submodule."""
        with torch.random.fork_rng(devices=[]):
            tower = load_tower(self._source.weights, load_config(self._source))
        return tower.to(self.backbone.device, self.backbone.dtype)

    def seeing(self, batch: Sequence[Encoded]) -> AbstractContextManager[None]:
        pictures = [picture for encoded in batch for picture in encoded.pictures]
        return self.backbone.seeing(Scene(pictures, self.backbone.decoder, lambda: self._tower) if pictures else None)

    def forward(self, batch: Sequence[Encoded], answers: bool = True) -> Scores:
        """Without `answers`, only the impressions are computed."""
        anchors = [encoded.anchor for encoded in batch if encoded.anchor and (self.novelty or not answers)]
        prompts = [prompt for encoded in batch for prompt in encoded.prompts if answers]
        with self.seeing(batch):
            if prompts or anchors:
                logits, hidden = self.head(self.backbone, [*prompts, *anchors])
            else:
                logits, hidden = torch.empty(0, 1), self.backbone([e.state.path[: e.state.stop] for e in batch])
        states = hidden.states.detach().float()
        firsts = np.cumsum([0] + [len(encoded.prompts) if answers else 1 for encoded in batch[:-1]])
        vectors = pool(
            states, [hidden.rows[i][e.state.start : e.state.stop] for i, e in zip(firsts, batch, strict=True)]
        )
        doubts = torch.zeros(len(batch))
        if anchors:
            logits, of_anchors = logits.split([len(logits) - len(anchors), len(anchors)])
            rows = hidden.rows[len(prompts) :]
            vectors += pool(states, [row[anchor.question.start :] for anchor, row in zip(anchors, rows, strict=False)])
            doubts = 1 - of_anchors.detach().float().softmax(-1).amax(-1).cpu()
        asked = [question for encoded in batch for question in encoded.asked if answers]
        return Scores(_in_request_order(logits, asked), Impressions(vectors.cpu(), doubts))

    @torch.no_grad()
    def read(self, batch: Sequence[Encoded]) -> tuple[list[Tensor], list[float | None]]:
        """Returns the probabilities of the options of each question of each request, and each request's novelty."""
        counts = [len(q.criteria) for encoded in batch for q in encoded.request.questions.values()]
        logits, impressions = self(batch)
        rows = [row[:count] for row, count in zip(logits.cpu().double().softmax(-1), counts, strict=True)]
        return rows, self.novelty(impressions).tolist() if self.novelty else [None] * len(batch)

    def outputs(self, batch: Sequence[Encoded]) -> list[Tensor]:
        return self.read(batch)[0]

    @torch.no_grad()
    def impressions(self, batch: Sequence[Encoded]) -> Impressions:
        return self(batch, answers=False).impressions

    def run(self, batch: Sequence[Encoded]) -> list[DecisionReply]:
        counts = list(map(self._counts, batch))
        probabilities, novelties = self.read(batch)
        rows, replies = iter(probabilities), []
        for encoded, novelty, own in zip(batch, novelties, counts, strict=True):
            questions = zip(encoded.request.questions.items(), encoded.asked, strict=True)
            answers = {name: self._answer(q, asked, next(rows), novelty) for (name, q), asked in questions}
            usage = {"input_tokens": encoded.tokens, "output_tokens": 0}
            replies.append(DecisionReply(answers, usage, novelty, counts=own))
        return replies

    def _counts(self, encoded: Encoded) -> TokenCounts:
        if not (cache := self.backbone.cache) or encoded.tokens > cache.capacity:
            return TokenCounts(encoded.tokens)
        cached = tree_size([path[: cache.known(path)] for prompt in encoded.prompts for path in prompt.paths])
        return TokenCounts(encoded.tokens, 0, cached, encoded.tokens - cached)

    def _answer(self, question: Question, asked: Reworded, probabilities: Tensor, novelty: float | None) -> Answer:
        answer = question.answer(probabilities.tolist())
        if (threshold := self.encode.trained.threshold(question)) is not None:
            answer["x_yes"] = answer["noul"] >= threshold
        if novelty is not None or self.cutoff is not None:
            answer["x_needs_review"] = (novelty or 0) > 1 or chosen(answer)[1] < (self.cutoff or 0)
        if asked.warning:
            answer["x_warning"] = asked.warning
        return answer

    def save(self, folder: Path) -> None:
        """Writes all that is not the network's."""
        self.head.save(folder)
        if self.novelty:
            self.novelty.save(folder)


def _in_request_order(logits: Tensor, asked: list[Reworded]) -> Tensor:
    if not any(question.order for question in asked):
        return logits
    places = np.tile(np.arange(logits.shape[1]), (len(asked), 1))
    for row, question in zip(places, asked, strict=True):
        row[: len(question.order or ())] = question.order or ()
    return logits.gather(1, torch.as_tensor(places, device=logits.device))
