"""The tokens that an adapter has added to its base, or trained."""

import json
from pathlib import Path

from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from conf.errors import InputError
from modeling.folder.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS

WHOLE = "weight", "base_layer.weight", "token_adapter.base_layer.weight"  # a layer's own matrix, inside PEFT's wrappers


def trained_tokens(folder: Path) -> list[int]:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    indices = config.get("trainable_token_indices") or config.get("token_indices") or []
    return sorted({token for tokens in indices.values() for token in tokens} if isinstance(indices, dict) else indices)


def saved_rows(model: PreTrainedModel, folder: Path) -> dict[nn.Module, int]:
    """Returns the rows of the embeddings and of the output layer, for each that the adapter holds whole."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    layers = {
        f"base_model.model.{name}.{x}": part for name, part in model.named_modules() if part in ends for x in WHOLE
    }
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        return {layers[name]: file.get_slice(name).get_shape()[0] for name in layers.keys() & file.keys()}


def fit(model: PreTrainedModel, folder: Path) -> None:
    """Resizes the embeddings and the output layer to the vocabulary that the adapter was trained with."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    saved, trained, old = saved_rows(model, folder), trained_tokens(folder), len(embedding.weight)
    size = max(saved.values(), default=max([old, *(token + 1 for token in trained)]))
    if size > old:
        is_tied = head is None or head.weight is embedding.weight
        is_whole = bool(saved) if is_tied else len(saved) == 2
        if not (is_whole or (is_tied and len([token for token in trained if token >= old]) == size - old)):
            raise InputError(
                f"The adapter in {folder} has {size - old:,} more tokens than its base, and lacks some of their "
                "weights: save it with save_embedding_layers=True."
            )
    if size != old:
        model.resize_token_embeddings(size, mean_resizing=False)
