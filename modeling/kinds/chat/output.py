"""A language model's output layer: from states to logits, and to the log-probabilities of given tokens."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from conf.schema import EngineSettings
from modeling.backends.base import Backend
from modeling.network.head import Head

CHUNK_LOGITS = 1 << 25  # held at once: 128 MiB


class OutputLayer(nn.Module):
    def __init__(
        self,
        hf_model: PreTrainedModel,
        backend: Backend,
        engine: EngineSettings,
        sharded: bool = False,
        plain: bool = False,
    ) -> None:
        """Packs the layer and moves it to the device, unless it will be `sharded`. A `plain` one is not packed."""
        super().__init__()
        head, layer = Head(hf_model), hf_model.get_output_embeddings()
        may_pack = type(layer) is nn.Linear and not (sharded or plain or layer.weight.requires_grad)
        if may_pack and (packed := backend.linear([layer], engine, layer.weight.dtype)):
            hf_model.set_submodule(head.layer_name, layer := packed)
        self.layer, self.others = layer, nn.ModuleList(head.others)
        if backend.computes_in_fp32(engine):
            self.float()
        if not sharded:
            self.to(backend.device)
        self._rows = max(1, CHUNK_LOGITS // hf_model.config.get_text_config().vocab_size)
        self._head = None if head.is_bare and not plain else head

    def forward(self, states: Tensor) -> Tensor:
        return (self._head.logits(states, self.layer) if self._head else self.layer(states)).float()

    def log_probabilities(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of each token under its state, and whether it was the likeliest.

        Chunks are recomputed going backward.
        """
        if len(states) <= self._rows:
            return self._chunk(states, tokens)
        pairs = zip(states.split(self._rows), tokens.split(self._rows), strict=True)
        found, likeliest = zip(*(checkpoint(self._chunk, *pair, use_reentrant=False) for pair in pairs), strict=True)
        return torch.cat(found), torch.cat(likeliest)

    def _chunk(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        everything = self(states).log_softmax(-1)
        found = everything.gather(1, tokens[:, None]).squeeze(1)
        return found, found.detach() >= everything.detach().amax(-1)
