"""The `decision` kind: a network, a head, and the way from a request to its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from conf.body import Body
from conf.errors import InputError
from conf.schema import EngineSettings
from modeling.families.table import max_positions
from modeling.folder.source import Source
from modeling.kinds.decision import joint, readout
from modeling.kinds.decision.request import MAX_REQUEST_TOKENS, DecisionReply, Request, parse_request
from modeling.kinds.request import TokenCounts, TooLongError
from modeling.network.loading import Network, load_config, load_tokenizer
from modeling.tree.packing import tree_size

Prompt = joint.JointPrompt | readout.ReadoutPrompt  # each head has its own


@dataclass(frozen=True)
class Encoded:
    request: Request
    prompts: list[Prompt]  # one for each question
    tokens: int  # what a batch pays for it


class Encoder:
    """Turns text into tokens, the same in training and in serving. It needs no weights."""

    def __init__(self, source: Source, head: str | None = None) -> None:
        """`head` names a new head to train. Without it, the folder's files say which it has."""
        self.head = head or ("joint" if (source.folder / joint.FILE).exists() else "readout")
        tokenizer, config = load_tokenizer(source), load_config(source)
        positions = max_positions(config.get_text_config(), MAX_REQUEST_TOKENS)
        self._prompts: Callable[[Request], Sequence[Prompt]]
        if self.head == "joint":
            self._prompts = joint.JointEncoder(tokenizer, positions)
        else:
            self.config = readout.load_decision_config(source, tokenizer)
            try:
                self._prompts = readout.ReadoutEncoder(tokenizer, self.config, config, positions)
            except ValueError as error:
                raise InputError(f"The decision template of {source.base} does not render: {error}") from None

    def __call__(self, body: Body) -> Encoded:
        request = parse_request(body)
        prompts = list(self._prompts(request))
        if (total := tree_size([path for p in prompts for path in p.all_paths])) > MAX_REQUEST_TOKENS:
            problem = f"need {total:,} tokens together, and the limit is {MAX_REQUEST_TOKENS:,}: send fewer"
            raise TooLongError(("questions",), problem)
        return Encoded(request, prompts, tree_size([path for p in prompts for path in p.paths]))


class DecisionModel(nn.Module):
    def __init__(self, network: Network, source: Source, engine: EngineSettings, head: str | None = None) -> None:
        super().__init__()
        self._network, self.backbone = network, network.backbone
        self.encode = Encoder(source, head)
        self.head: joint.JointHead | readout.ReadoutHead
        if self.encode.head == "joint":
            self.head = joint.JointHead(self.backbone.decoder.config.hidden_size, engine.option_cache)
            if head is None:
                self.head.load(source.folder)
        else:
            self.head = readout.ReadoutHead(network.hf_model, self.encode.config)
        self.head.to(self.backbone.device)

    @property
    def hf_model(self) -> PreTrainedModel:
        return self._network.hf_model

    def forward(self, batch: Sequence[Encoded]) -> Tensor:
        """Returns the logits [the questions of all requests, most options], padded with -inf."""
        return self.head(self.backbone, [prompt for encoded in batch for prompt in encoded.prompts])

    @torch.no_grad()
    def outputs(self, batch: Sequence[Encoded]) -> list[Tensor]:
        """Returns the probabilities of the options of each question of each request."""
        counts = [len(q.criteria) for encoded in batch for q in encoded.request.questions.values()]
        return [row[:count] for row, count in zip(self(batch).cpu().double().softmax(-1), counts, strict=True)]

    def run(self, batch: Sequence[Encoded]) -> list[DecisionReply]:
        cache = self.backbone.cache
        hits = [len(cache.find(encoded.prompts[0].paths[0])) if cache else 0 for encoded in batch]
        rows, replies = iter(self.outputs(batch)), []
        for encoded, cached in zip(batch, hits, strict=True):
            answers = {name: q.answer(next(rows).tolist()) for name, q in encoded.request.questions.items()}
            usage, counts = {"input_tokens": encoded.tokens, "output_tokens": 0}, TokenCounts(encoded.tokens, 0, cached)
            replies.append(DecisionReply(answers, usage, counts=counts))
        return replies
