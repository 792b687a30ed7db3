"""LoRA adapters, through PEFT."""

from pathlib import Path

import peft
from peft import PeftModel
from safetensors.torch import load_file
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from conf.errors import InputError
from conf.schema import ModelSettings
from modeling.folder.source import ADAPTER_WEIGHTS, Source
from modeling.private.peft_api import set_dropout, with_fast_lora
from modeling.private.transformers_api import forget_tied_weights
from quant.layers import blocks, linears


class Trainable:
    """Trains the base's own adapter, or a new one on every linear layer of the blocks. All else is frozen."""

    def __init__(self, model: PreTrainedModel, settings: ModelSettings, base: Source) -> None:
        task = _task_of(model)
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
            self._adapted = with_fast_lora(peft.get_peft_model(model, config)).eval()
        config = self._adapted.active_peft_config
        config.base_model_name_or_path = base.base
        config.revision = None if base.base_revision.startswith("sha256:") else base.base_revision

    def train(self, mode: bool) -> None:
        """Switches the adapter's dropout. The base's stays off, since it would differ between a tree and its paths."""
        set_dropout(self._adapted, mode)

    def save(self, folder: Path) -> None:
        self._adapted.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card


def _task_of(model: PreTrainedModel) -> str | None:
    if hasattr(model, "score"):
        return "SEQ_CLS"
    return "CAUSAL_LM" if isinstance(model, GenerationMixin) else None


def attach(model: PreTrainedModel, folder: Path, training_for: str | None = None) -> PeftModel:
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
        new_head = training_for == "SEQ_CLS" and config.task_type != "SEQ_CLS"
        config.task_type, config.inference_mode = training_for or config.task_type, not training_for
        adapted = peft.get_peft_model(model, config)
        initial = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        if new_head:
            tensors |= {name: tensor for name, tensor in initial.items() if name.endswith(".score.weight")}
        needed = set(initial)
        allowed = needed | set(adapted.state_dict())  # adapters on embeddings carry those embeddings along
        if wrong := sorted(needed - set(tensors)) or sorted(set(tensors) - allowed):
            verb = "lacks" if wrong[0] in needed else "has no place for"
            raise ValueError(f"it {verb} {len(wrong)} tensors, such as {wrong[0]}")
        peft.set_peft_model_state_dict(adapted, tensors)
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The adapter in {folder} does not fit its base: {cause}.") from None
    return with_fast_lora(adapted if training_for else adapted.requires_grad_(False)).eval()


def _untie_if_adapted(model: PreTrainedModel, names: list[str]) -> None:
    """Unties the head if it is adapted. Merging would add its update to the embeddings, and theirs to the head."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is not embedding.weight:
        return
    tied = [name for name, module in model.named_modules() if module in (head, embedding)]
    if any(f".{module}." in name for module in tied for name in names):
        head.weight = nn.Parameter(embedding.weight.detach().clone())
        forget_tied_weights(model)
