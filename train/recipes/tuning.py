"""A language model made trainable, by an adapter or in all its weights: the start of every recipe that tunes one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from conf.errors import InputError
from conf.schema import EngineSettings, Settings
from modeling.backends.base import Backend
from modeling.families.table import takes_trees
from modeling.folder.source import GENERATION_CONFIG, Source
from modeling.kinds.lookup import uncached
from modeling.network import adapter
from modeling.network.backbone import Backbone
from modeling.network.loading import Network, load_config, load_weights, packs, place, place_unpacked
from quant.checkpoint import is_fp4
from quant.layers import decoder_of
from train import distributed
from train.sharding import Whole


def check_base(settings: Settings, base: Source, may_be_full: bool = False) -> str:
    """Returns the schedule that the run will follow."""
    sharded = settings.train.strategy == "fsdp"
    if settings.model.full and not may_be_full:
        raise InputError(f"model.full=true is not valid here: the {settings.recipe} recipe trains an adapter.")
    if settings.model.full and (base.adapter or is_fp4(base.weights)):
        raise InputError(f"model.full=true needs dense weights: `seatrial export` {base.folder} first.")
    if sharded and is_fp4(base.weights):
        raise InputError("train.strategy=fsdp only shards a dense base: use ddp.")
    return settings.train.schedule if takes_trees(load_config(base).get_text_config()) else "plain"


def activations(settings: Settings, backend: Backend) -> str:
    """Returns how the base computes outside autocast, and so how the reload check must run it."""
    wide = backend.computes_in_fp32(EngineSettings()) or settings.train.precision == "fp32" or settings.model.full
    return "fp32" if wide else "bf16"


class TrainableModel:
    def __init__(
        self, settings: Settings, base: Source, backend: Backend, trees: bool, classifier: bool = False
    ) -> None:
        packed, engine = packs(base), uncached(activations(settings, backend))
        hf_model = load_weights(base, classifier, expand=not packed)
        decoder, self._base, self._template = decoder_of(hf_model), base, settings.chat.template
        sharded = settings.train.strategy == "fsdp"  # that takes plain parameters, and moves each shard itself
        if settings.model.full:
            for name, parameter in hf_model.to("cpu" if sharded else backend.device, torch.float32).named_parameters():
                parameter.requires_grad_("early_exit_gate" not in name)  # no loss here reaches a looped model's gate
        elif sharded:
            decoder.to(torch.float32 if engine.activations == "fp32" else None)
        elif packed:
            place(decoder, backend, engine, fuse=False)
        if classifier:
            hf_model.score.to(backend.device, torch.float32)
        self._adapter = None if settings.model.full else adapter.Trainable(hf_model, settings.model, base)
        if not (sharded or packed):  # only now, since an adapter may compute with the weights
            place_unpacked(decoder, backend, engine)
        backbone = Backbone(decoder, backend, trees and not base.is_plain, pads=sharded or not base.is_plain)
        backbone.sorts &= not sharded  # all workers must make the same number of passes
        self.network = Network(hf_model, backbone, base.is_plain)
        backbone.accelerate_training(settings.engine)

    def train(self, mode: bool) -> None:
        if self._adapter:
            self._adapter.train(mode)

    def save(self, to: Path) -> None:
        (self._adapter.save if self._adapter else self.network.hf_model.save_pretrained)(to)
        self._base.copy_tokenizer(to)
        (to / GENERATION_CONFIG).unlink(missing_ok=True)  # transformers writes a blank one
        self._base.copy_file(GENERATION_CONFIG, to)
        if self._template:
            (to / "chat_template.jinja").write_text(self._template, encoding="utf-8")


class InitialPolicy:
    """Keeps the model as it was before its first step. Only the trainable parameters are held a second time."""

    def __init__(self, tuned: TrainableModel, shards: Whole) -> None:
        self._tuned, self._shards = tuned, shards
        self._values = {p: p.detach().clone() for p in tuned.network.hf_model.parameters() if p.requires_grad}

    @contextlib.contextmanager
    def in_place(self, training: bool) -> Iterator[None]:
        """Puts the initial weights in place for the length of the block. `training` is the mode to return to."""
        self._swap(False)
        try:
            with torch.no_grad():
                yield
        finally:
            self._swap(training)

    def _swap(self, training: bool) -> None:
        self._tuned.train(training)
        for parameter, value in self._values.items():
            if self._shards.is_sharded:  # FSDP keeps the shard's address
                distributed.exchange(parameter, value)
            else:
                parameter.data, self._values[parameter] = value, parameter.data
        self._shards.refresh()
        torch.clear_autocast_cache()  # it would go on giving the other policy's weights
