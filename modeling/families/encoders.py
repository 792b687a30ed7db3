"""Tells an encoder, such as BERT, from a language model that generates. Some families can be either."""

from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

CAUSAL_CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # by family
OFFSET = 2  # RoBERTa and its kin leave their first two positions unused


def is_encoder(config: PreTrainedConfig) -> bool:
    generates = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    is_saved_so = CAUSAL_CLASSES.get(config.model_type) in (config.architectures or ())
    return config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (generates or is_saved_so)


def read_as_decoder(config: PreTrainedConfig) -> None:
    if is_encoder(config) and config.model_type in CAUSAL_CLASSES:
        config.architectures = [CAUSAL_CLASSES[config.model_type]]
