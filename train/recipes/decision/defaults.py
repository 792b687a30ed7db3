"""The settings that suit a base, by its kind and size. docs/training.md says which of them were measured."""

from transformers import PreTrainedConfig

from conf.schema import StoredSettings
from modeling.families.encoders import is_encoder

# An update moves a layer's outputs in proportion to its width, so wider bases get lower rates.
DECODER_RATE, DECODER_WIDTH = 1.5e-3, 576
ENCODER_RATE, ENCODER_WIDTH = 3e-3, 384


def defaults_for(config: PreTrainedConfig) -> StoredSettings:
    width = getattr(config.get_text_config(), "hidden_size", DECODER_WIDTH)
    if not is_encoder(config):
        return {"train.lr": _narrowed(DECODER_RATE, DECODER_WIDTH, width)}
    epochs = 3.0 if width <= ENCODER_WIDTH else 2.0
    return {"train.lr": _narrowed(ENCODER_RATE, ENCODER_WIDTH, width), "train.epochs": epochs, "train.patience": 2}


def _narrowed(rate: float, up_to: int, width: int) -> float:
    return float(f"{rate * min(1, up_to / width):.2g}")
