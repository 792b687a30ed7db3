"""LoRA adapters, through PEFT."""

import json
import re
import warnings
from pathlib import Path

import peft
import torch
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from conf.errors import InputError
from conf.schema import ModelSettings
from modeling.folder.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from modeling.network import experts, vocabulary
from modeling.private.peft_api import set_dropout, with_fast_lora
from modeling.private.transformers_api import set_tied_weights
from quant.layers import blocks, linears, only_multiplies

PLAIN_TENSOR = re.compile(r"(?!.*\.experts\.).*\.\d+\..*\.lora_[AB]\.weight|.*\.score\.weight")
# These change the base before training, by chance or by data that the adapter does not hold.
LOST_BASES = "pissa_niter", "corda", "astra", "loftq", "lora_ga"
MAMBAS = "mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"  # PEFT puts no adapter on their `out_proj`
# These work through PEFT's own `forward` or `generate`, and not inside the layers.
WRAPPING_METHODS, WRAPPING_OPTIONS = ("ADAPTION_PROMPT", "POLY", "XLORA"), ("alora_invocation_tokens", "arrow_config")


class Trainable:
    """Trains the base's own adapter, or a new one on every linear layer of the blocks. All else is frozen."""

    def __init__(self, model: PreTrainedModel, settings: ModelSettings, base: Source) -> None:
        task = _task_of(model)
        self._saves_embeddings = False
        if base.adapter:
            self._saves_embeddings = isinstance(model, PreTrainedModel) and bool(
                vocabulary.saved_rows(model, base.adapter)
            )
            self._adapted = attach(model, base.adapter, training_for=task)
        else:
            with experts.hidden(model):
                layers = {n: x for prefix, block in blocks(model).items() for n, x in linears(block, prefix).items()}
                targets = [name for name, layer in layers.items() if _takes_lora(model, name, layer)]
                config = peft.LoraConfig(
                    r=settings.lora_rank,
                    lora_alpha=settings.lora_alpha,
                    lora_dropout=settings.lora_dropout,
                    target_modules=targets,
                    task_type=task,
                )
                self._adapted = with_fast_lora(peft.get_peft_model(model, config))
            if experts.mixtures(model):  # PEFT has shortened the names, and would load those onto the experts too
                self._adapted.active_peft_config.target_modules = targets
            self._adapted.eval()
        config = self._adapted.active_peft_config
        config.base_model_name_or_path = base.base
        config.revision = None if base.base_revision.startswith("sha256:") else base.base_revision

    def train(self, mode: bool) -> None:
        """Switches the adapter's dropout. The base's stays off, since it would differ between a tree and its paths."""
        set_dropout(self._adapted, mode)

    def save(self, folder: Path) -> None:
        self._adapted.save_pretrained(folder, save_embedding_layers=self._saves_embeddings)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card


def _takes_lora(model: PreTrainedModel, name: str, layer: nn.Module) -> bool:
    is_refused = name.endswith(".out_proj") and getattr(model.config, "model_type", None) in MAMBAS
    return only_multiplies(layer) and not is_refused


def _task_of(model: PreTrainedModel) -> str | None:
    if hasattr(model, "score"):
        return "SEQ_CLS"
    return "CAUSAL_LM" if isinstance(model, GenerationMixin) else None


def task_in(folder: Path) -> str | None:
    return json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("task_type")


def read_config(folder: Path) -> peft.PeftConfig:
    """Refuses, by name, an adapter that could not give here what it gave in training."""
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}: save the adapter as safetensors.")
    try:
        config = peft.PeftConfig.from_pretrained(folder)
        safe_open(folder / ADAPTER_WEIGHTS, "pt")
    except (KeyError, TypeError, ValueError, ImportError, SafetensorError) as error:
        raise InputError(f"The adapter in {folder} does not load: {_one_line(error)}.") from None
    method = peft.PeftType(config.peft_type).value
    if config.is_prompt_learning or method in WRAPPING_METHODS:
        raise InputError(f"The adapter in {folder} is of the method {method}, which is not supported: use LoRA.")
    if options := [option for option in WRAPPING_OPTIONS if getattr(config, option, None)]:
        raise InputError(f"The adapter in {folder} has {options[0]}, which is not supported: use LoRA without it.")
    if str(start := getattr(config, "init_lora_weights", "")).lower().startswith(LOST_BASES):
        raise InputError(
            f"The adapter in {folder} has init_lora_weights={start}, so the base that it was trained on cannot be "
            "rebuilt: save it with path_initial_model_for_weight_conversion, or merged."
        )
    config.base_model_name_or_path = None  # or PEFT warns that the hub's name has become a folder's
    return config


def beyond_plain_lora(folder: Path | None) -> str | None:
    """Names what needs the base's dense weights, or changes them. Plain LoRA on the blocks goes onto packed layers."""
    if folder is None:
        return None
    read_config(folder)
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    plain: dict[str, list[object]] = {
        "peft_type": ["LORA"],
        "init_lora_weights": [True, False, "gaussian", None],
        "layer_replication": [None],
    }
    if keys := [key for key, values in plain.items() if config.get(key) not in values]:
        return f"has {keys[0]}={config[keys[0]]}"
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        return next((f"holds {name}" for name in file.keys() if not PLAIN_TENSOR.fullmatch(name)), None)  # noqa: SIM118


def attach(model: PreTrainedModel, folder: Path, training_for: str | None = None) -> PeftModel:
    """Loads a saved adapter. Every tensor must be used and every target filled; PEFT itself only warns.

    It is frozen, unless `training_for` names a task of PEFT's. A new task may bring a new head.
    """
    config, tensors = read_config(folder), load_file(folder / ADAPTER_WEIGHTS)
    new_head = training_for == "SEQ_CLS" and config.task_type != "SEQ_CLS"
    config.task_type, config.inference_mode = training_for or config.task_type, not training_for
    if isinstance(model, PreTrainedModel):
        vocabulary.fit(model, folder)
        adapted_layers = {name.removeprefix("base_model.model.").rpartition(".lora_")[0] for name in tensors} - {""}
        if experts.mixtures(model) and adapted_layers and adapted_layers <= linears(model).keys():
            config.target_modules = adapted_layers  # a short name such as `down_proj` would also mean the experts
    try:
        with experts.hidden(model), warnings.catch_warnings(action="ignore"):  # its advice is for whoever trained it
            adapted = peft.get_peft_model(model, config)
            initial = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            if new_head:
                tensors |= {name: tensor for name, tensor in initial.items() if name.endswith(".score.weight")}
            lacking = sorted(initial.keys() - tensors.keys())
            result = peft.set_peft_model_state_dict(adapted, tensors)  # it renames those of earlier versions
        if lacking and any(".default" in name for name in result.missing_keys):
            raise ValueError(f"it lacks {len(lacking)} tensors, such as {lacking[0]}")
        repeated = {name.replace(".default", "") for name in adapted.state_dict()}  # it saves some tensors twice
        if spare := sorted(set(result.unexpected_keys) - repeated):
            raise ValueError(f"it has no place for {len(spare)} tensors, such as {spare[0]}")
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The adapter in {folder} does not fit its base: {_one_line(error)}.") from None
    return with_fast_lora(adapted if training_for else adapted.requires_grad_(False)).eval()


def merged(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Returns the model with the adapter in its weights. Layers that shared a matrix may each get another update."""
    ties = dict(getattr(model, "all_tied_weights_keys", {}))
    adapted, seen = attach(model, folder), set[int]()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.data_ptr() in seen:
                module.register_parameter(name, nn.Parameter(parameter.detach().clone(), requires_grad=False))
            seen.add(parameter.data_ptr())
    try:
        with warnings.catch_warnings(action="ignore"):
            model = adapted.merge_and_unload()
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        method = peft.PeftType(adapted.active_peft_config.peft_type).value
        raise InputError(f"PEFT cannot merge the {method} adapter in {folder}: {_one_line(error)}.") from None
    if ties:
        _tie_if_still_equal(model, ties)
    return model


def _tie_if_still_equal(model: PreTrainedModel, ties: dict[str, str]) -> None:
    pairs = ties.items()
    if all(torch.equal(model.get_parameter(copy), model.get_parameter(origin)) for copy, origin in pairs):
        for copy, origin in pairs:
            owner, _, name = copy.rpartition(".")
            setattr(model.get_submodule(owner), name, model.get_parameter(origin))
        set_tied_weights(model, ties)
    else:
        set_tied_weights(model, {})


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
