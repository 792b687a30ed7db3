"""The parts of transformers that it does not promise to keep. `tests/test_private_apis.py` checks each of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, TokenizersBackend, core_model_loading, masking_utils
from transformers.decision import DecisionConfig, template_utils
from transformers.decision.modeling_utils import DecisionMixin
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.utils import chat_parsing

# A looped model is built from these two.
llama = modeling_llama
create_causal_mask = masking_utils.create_causal_mask

ResponseParser, parse_response = chat_parsing.ResponseParser, chat_parsing.parse_response
ResponseTemplate = dict[str, Any]
ParserEvent = dict[str, Any]


def response_template_of(tokenizer: TokenizersBackend, config: PreTrainedConfig) -> ResponseTemplate | None:
    """Returns the tokenizer's own, or else the one that `transformers serve` has for the family."""
    from transformers.cli.serving.utils import get_response_template  # only a model that answers needs it

    return get_response_template(tokenizer, config)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Runs Qwen3.5's gated delta rule on [runs, tokens, heads, ...]. Returns the outputs and the last matrices."""
    options = {"g": decay, "beta": beta, "initial_state": first, "output_final_state": True}
    if (tokens := q.shape[1]) == 1:
        return modeling_qwen3_5.torch_recurrent_gated_delta_rule(q, k, v, use_qk_l2norm_in_kernel=True, **options)
    chunk = min(64, max(16, 1 << (tokens - 1).bit_length()))
    return modeling_qwen3_5.torch_chunk_gated_delta_rule(
        q, k, v, chunk_size=chunk, use_qk_l2norm_in_kernel=True, **options
    )


def use_attention(config: PreTrainedConfig, implementation: str) -> None:
    config._attn_implementation = implementation


def drop_named_kernels(config: PreTrainedConfig) -> None:
    """Drops any kernels on the hub that the config names, which transformers would fetch and run."""
    config._attn_implementation = config._experts_implementation = None


def set_tied_weights(model: PreTrainedModel, ties: dict[str, str]) -> None:
    """Tells transformers which weights are copies of which, so that it saves and reloads the model as it is."""
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = bool(ties)
    model.all_tied_weights_keys = ties


def as_stored(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames, splits and joins the model's tensors into those that a checkpoint of its family holds."""
    return core_model_loading.revert_weight_conversion(model, tensors)


def is_mixture(module: nn.Module) -> bool:
    """Returns whether the module holds the matrices of all its experts in stacked tensors."""
    return is_sorted_mixture(module) or (hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated"))


def is_sorted_mixture(module: nn.Module) -> bool:
    """Returns whether it is Llama 4's, which takes an equal run of rows for each expert and describes no layout."""
    return type(module).__name__ == "Llama4TextExperts"


def activate_expert(mixture: nn.Module, projected: Tensor) -> Tensor:
    return mixture._apply_gate(projected) if mixture.has_gate else mixture.act_fn(projected)  # type: ignore[operator]


def finish_expert(mixture: nn.Module, out: Tensor, experts: Tensor) -> Tensor:
    return mixture._apply_post_expert_norm(out, experts) if mixture.has_post_expert_norm else out  # type: ignore[operator]


def published_decision_configs(folder: Path) -> tuple[PreTrainedConfig | None, DecisionConfig | None]:
    """Returns the model's config and the decision config, for a checkpoint that has a published head beside it."""
    return transformers.JevForDecision.checkpoint_config(folder)


def decision_model_loader() -> type[PreTrainedModel]:
    """Returns `JevForDecision` without its mixin, whose `from_pretrained` cannot report missing tensors."""
    return super(DecisionMixin, transformers.JevForDecision)  # type: ignore[return-value]


def label_token_ids(tokenizer: TokenizersBackend, labels: Sequence[str]) -> Sequence[int]:
    return template_utils.label_token_ids(tokenizer, labels)
