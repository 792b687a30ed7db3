"""LoRA adapters, through PEFT."""

from pathlib import Path
from typing import Any

import peft
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from conf.errors import InputError
from conf.schema import ModelSettings
from modeling.source import ADAPTER_WEIGHTS, Source
from quant.layers import blocks, linears


class Trainable:
    """The base's own adapter, or a new one on every linear layer of the blocks. All else is frozen."""

    def __init__(self, model: Any, settings: ModelSettings, base: Source) -> None:
        task = "SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM" if isinstance(model, GenerationMixin) else None
        if base.adapter:
            self._adapted = attach(model, base.adapter, training_for=task)
        else:
            config = peft.LoraConfig(
                r=settings.lora_rank,
                lora_alpha=settings.lora_alpha,
                lora_dropout=settings.lora_dropout,
                target_modules=[name for prefix, block in blocks(model).items() for name in linears(block, prefix)],
                task_type=task,
            )
            self._adapted = _shorten(peft.get_peft_model(model, config)).eval()
        config = self._adapted.active_peft_config
        config.base_model_name_or_path = base.base
        config.revision = None if base.base_revision.startswith("sha256:") else base.base_revision

    def train(self, mode: bool) -> None:
        """Only the adapter drops out. The base's own dropout would differ between a tree and its paths."""
        for module in self._adapted.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.lora_dropout.train(mode)

    def save(self, folder: Path) -> None:
        self._adapted.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card


def _shorten(adapted: Any) -> Any:
    """PEFT copies the input to the adapter's type, and scales and adds the update in two passes. This needs none."""
    for layer in adapted.modules():
        plain = type(layer) is peft.tuners.lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values())
        if plain and isinstance(layer.base_layer, nn.Linear):
            layer.forward = _add_in_place.__get__(layer)
    return adapted


def _add_in_place(layer: Any, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    out = layer.base_layer(rows)
    for name, down in layer.lora_A.items():
        inputs = layer.lora_dropout[name](rows).to(out.dtype)
        low = nn.functional.linear(inputs, down.weight.to(out.dtype)) * layer.scaling[name]
        out.addmm_(low.to(out.dtype), layer.lora_B[name].weight.T.to(out.dtype))
    return out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])


def attach(model: Any, folder: Path, training_for: str | None = None) -> Any:
    """Loads a saved adapter. Every tensor must be used and every target filled; PEFT itself only warns.

    It is frozen, unless `training_for` names a task of PEFT's. A new task may bring a new head.
    """
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}: save the adapter as safetensors.")
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    if isinstance(model, PreTrainedModel):
        _untie_if_adapted(model, list(tensors))
    try:
        config = peft.PeftConfig.from_pretrained(folder)
        config.base_model_name_or_path = None  # or PEFT warns that the hub's name has become a folder's
        new_head = training_for == "SEQ_CLS" != config.task_type
        config.task_type, config.inference_mode = training_for or config.task_type, not training_for
        adapted = peft.get_peft_model(model, config)
        initial = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        tensors |= {name: tensor for name, tensor in initial.items() if new_head and name.endswith(".score.weight")}
        needed = set(initial)
        allowed = needed | set(adapted.state_dict())  # adapters on embeddings carry those embeddings along
        if wrong := sorted(needed - set(tensors)) or sorted(set(tensors) - allowed):
            verb = "lacks" if wrong[0] in needed else "has no place for"
            raise ValueError(f"it {verb} {len(wrong)} tensors, such as {wrong[0]}")
        peft.set_peft_model_state_dict(adapted, tensors)
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The adapter in {folder} does not fit its base: {cause}.") from None
    return _shorten(adapted if training_for else adapted.requires_grad_(False)).eval()


def _untie_if_adapted(model: Any, names: list[str]) -> None:
    """Merging into a tied matrix would add the head's update to the embeddings, and theirs to the head."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is not embedding.weight:
        return
    tied = [name for name, module in model.named_modules() if module in (head, embedding)]
    if any(f".{module}." in name for module in tied for name in names):
        head.weight = nn.Parameter(embedding.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}
