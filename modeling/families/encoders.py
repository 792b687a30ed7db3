"""Tells an encoder, such as BERT, from a language model that generates. Some families can be either."""

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig

OFFSET = 2  # RoBERTa and its kin leave their first two positions unused


def _causal_class(config: PreTrainedConfig) -> str | None:
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__ if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else None


def is_encoder(config: PreTrainedConfig) -> bool:
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING:
        return False
    generates = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return not generates and _causal_class(config) not in (config.architectures or ())


def read_as_decoder(config: PreTrainedConfig) -> None:
    if is_encoder(config) and (name := _causal_class(config)):
        config.architectures = [name]
