"""The parts of transformers that it does not promise to keep. `tests/test_private_apis.py` checks each of them."""

from collections.abc import Sequence
from pathlib import Path

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, TokenizersBackend, masking_utils
from transformers.decision import DecisionConfig, template_utils
from transformers.decision.modeling_utils import DecisionMixin
from transformers.models.llama import modeling_llama

# A looped model is built from these two.
llama = modeling_llama
create_causal_mask = masking_utils.create_causal_mask


def use_attention(config: PreTrainedConfig, implementation: str) -> None:
    config._attn_implementation = implementation


def drop_named_kernels(config: PreTrainedConfig) -> None:
    """Drops any kernels on the hub that the config names, which transformers would fetch and run."""
    config._attn_implementation = config._experts_implementation = None


def forget_tied_weights(model: PreTrainedModel) -> None:
    """Keeps transformers from tying the output layer to the embeddings again when it saves the model."""
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def published_decision_configs(folder: Path) -> tuple[PreTrainedConfig | None, DecisionConfig | None]:
    """Returns the model's config and the decision config, for a checkpoint that has a published head beside it."""
    return transformers.JevForDecision.checkpoint_config(folder)


def decision_model_loader() -> type[PreTrainedModel]:
    """Returns `JevForDecision` without its mixin, whose `from_pretrained` cannot report missing tensors."""
    return super(DecisionMixin, transformers.JevForDecision)  # type: ignore[return-value]


def label_token_ids(tokenizer: TokenizersBackend, labels: Sequence[str]) -> Sequence[int]:
    return template_utils.label_token_ids(tokenizer, labels)
