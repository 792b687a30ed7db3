"""A language model's output layer: from states to logits, and to the log-probabilities of given tokens."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from conf.schema import EngineSettings
from modeling.backends.base import Backend

CHUNK_LOGITS = 1 << 25  # held at once: 128 MiB


class OutputLayer(nn.Module):
    def __init__(
        self, hf_model: PreTrainedModel, backend: Backend, engine: EngineSettings, sharded: bool = False
    ) -> None:
        """Packs the layer and moves it to the device, unless it will be `sharded`."""
        super().__init__()
        layer, config = hf_model.get_output_embeddings(), hf_model.config.get_text_config()
        may_pack = type(layer) is nn.Linear and not (sharded or layer.weight.requires_grad)
        if may_pack and (packed := backend.linear([layer], engine, layer.weight.dtype)):
            hf_model.set_output_embeddings(layer := packed)
        elif backend.computes_in_fp32(engine):
            layer.float()
        self.layer = layer if sharded else layer.to(backend.device)
        self._rows = max(1, CHUNK_LOGITS // config.vocab_size)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)

    def forward(self, states: Tensor) -> Tensor:
        logits = self.layer(states).float()
        logits = logits if self._scale == 1 else logits * self._scale
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits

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
