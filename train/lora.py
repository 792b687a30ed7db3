"""A frozen language model with a new adapter: the start of every recipe that tunes one."""

import torch

from conf.errors import InputError
from conf.schema import Settings
from modeling import adapter
from modeling.backbone import Backbone, takes_trees
from modeling.kinds import uncached
from modeling.network import Network, load_config, load_weights, place
from modeling.source import Source
from quant.checkpoint import is_fp4


def check_base(settings: Settings, base: Source) -> str:
    """Returns the schedule that the run will follow."""
    if settings.model.full:
        raise InputError(f"model.full=true is not valid here: the {settings.recipe} recipe trains an adapter.")
    if base.adapter:
        raise InputError(f"model.base={base.folder} is an adapter: name a full model.")
    if is_fp4(base.weights) and settings.train.strategy == "fsdp":
        raise InputError("train.strategy=fsdp cannot shard an FP4 base: use ddp, or a BF16 base.")
    return settings.train.schedule if takes_trees(load_config(base).get_text_config()) else "plain"


def activations(settings: Settings, device: torch.device) -> str:
    """How the base computes outside autocast, and so how the reload check must run it."""
    return "fp32" if device.type == "cpu" or settings.train.precision == "fp32" else "bf16"


class LoraBase:
    def __init__(self, settings: Settings, base: Source, device: torch.device) -> None:
        stock, engine = load_weights(base), uncached(activations(settings, device))
        decoder = stock.get_decoder()
        if settings.train.strategy == "ddp":
            place(decoder, device, engine, fuse=False)
        elif engine.activations == "fp32":  # FSDP shards plain parameters, and moves each shard itself
            decoder.float()
        self.adapter = adapter.Trainable(stock, settings.model, base)
        self.network = Network(stock, Backbone(decoder, device, settings.train.schedule == "prefix"))
