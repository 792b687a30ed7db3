"""Pictures among the tokens of a Qwen3.5 model.

A picture stands in a path as negative numbers that are drawn from its hash. So the prefix tree shares it, and the
prefix cache knows it again, just as they do a text.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import TYPE_CHECKING

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from conf.errors import InputError
from modeling.folder.source import Source
from modeling.tree.batch import Batch
from modeling.tree.packing import Path, Tree

if TYPE_CHECKING:  # a bare GPU box may lack it
    from PIL.Image import Image

MAX_PICTURE_TOKENS = 1024  # a larger picture is scaled down to so many
DECODER, TOWER = "model.language_model.", "model.visual."  # in the whole model; by itself the decoder is "model."


def can_see(config: PreTrainedConfig) -> bool:
    return config.model_type == "qwen3_5"


@dataclass(frozen=True, eq=False)
class Picture:
    tokens: Path  # one for each cell of its grid, row by row
    columns: int
    patches: Tensor  # these two are as the image processor gives them
    grid: Tensor


class PictureEncoder:
    """Cuts pictures into patches. It needs no weights."""

    def __init__(self, source: Source, config: PreTrainedConfig) -> None:
        self._source, self._config = source, config

    @functools.cached_property
    def _processor(self) -> transformers.BaseImageProcessor:
        folder = self._source.folder_with("tokenizer_config.json")
        try:
            return transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        except (OSError, ValueError):
            raise InputError(f"{self._source.base} has no preprocessor_config.json, so it reads no pictures.") from None

    def __call__(self, image: "Image") -> Picture:
        processor = self._processor
        most = min(processor.size.longest_edge, MAX_PICTURE_TOKENS * (processor.patch_size * processor.merge_size) ** 2)
        size = {"shortest_edge": min(processor.size.shortest_edge, most), "longest_edge": most}
        found = processor([image], size=size, return_tensors="pt")
        _, rows, columns = (found["image_grid_thw"][0] // processor.merge_size).tolist()
        digest = hashlib.shake_256(f"{image.size}".encode() + image.tobytes()).digest(8 * rows * columns)
        tokens = np.frombuffer(digest, "<i8") | np.iinfo(np.int64).min
        return Picture(tuple(tokens.tolist()), columns, found["pixel_values"], found["image_grid_thw"])

    def framed(self, picture: Picture) -> Path:
        return self._config.vision_start_token_id, *picture.tokens, self._config.vision_end_token_id


def load_tower(folder: FilePath, config: PreTrainedConfig) -> PreTrainedModel:
    tower, info = transformers.Qwen3_5VisionModel.from_pretrained(
        folder,
        config=config.vision_config,
        key_mapping={f"^{TOWER}": ""},
        dtype="auto",
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{folder} lacks dense weights for its vision encoder, such as {TOWER}{missing[0]}.")
    return tower.requires_grad_(False).eval()


def with_tower(text_model: PreTrainedModel, tower: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    """Returns the whole model around the two parts, for saving."""
    vars(config).pop("quantization_config", None)
    config.text_config, config.tie_word_embeddings = text_model.config, text_model.config.tie_word_embeddings
    with init_empty_weights():
        whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.visual, whole.model.language_model = tower.to(text_model.dtype), text_model.model
    whole.lm_head = text_model.lm_head
    return whole


class Scene:
    """Gives a decoder the vectors and the positions of tokens among which there are pictures."""

    def __init__(
        self, pictures: Sequence[Picture], decoder: PreTrainedModel, tower: Callable[[], PreTrainedModel]
    ) -> None:
        self._pictures, self._decoder, self._tower = list({p.tokens: p for p in pictures}.values()), decoder, tower
        self._cells = {token: (p, cell) for p in self._pictures for cell, token in enumerate(p.tokens)}

    def in_path(self, tokens: np.ndarray) -> dict[str, Tensor]:
        return self._inputs(tokens, self._positions(tokens))

    def in_tree(self, tree: Tree) -> Callable[[Batch], dict[str, Tensor]]:
        positions = np.empty((3, len(tree)), np.int64)
        for row in tree.leaves():
            positions[:, row] = self._positions(tree.tokens[row])
        return lambda batch: self._inputs(batch.tokens, positions[:, batch.fresh])

    def _positions(self, tokens: np.ndarray) -> np.ndarray:
        """Returns [time, row, column] for each token of a path. A picture takes as many places as its longer side."""
        steps, offsets = np.ones(len(tokens), np.int64), np.zeros((3, len(tokens)), np.int64)
        at = np.flatnonzero(tokens < 0)
        while len(at):
            picture, _ = self._cells[int(tokens[at[0]])]
            own, at = np.split(at, [len(picture.tokens)])
            offsets[1:, own] = np.divmod(np.arange(len(own)), picture.columns)
            steps[own], steps[own[-1]] = 0, offsets[:, own].max() + 1
        return steps.cumsum() - steps + offsets

    def _inputs(self, tokens: np.ndarray, positions: np.ndarray) -> dict[str, Tensor]:
        """Runs the vision encoder on the pictures that have tokens here, and so on none that a cache holds."""
        embeddings = self._decoder.get_input_embeddings()
        device = embeddings.weight.device
        vectors = embeddings(torch.as_tensor(tokens.clip(0), device=device))
        if cells := [self._cells[token] for token in tokens[tokens < 0].tolist()]:
            seen = {picture: self._look(picture) for picture in dict.fromkeys(picture for picture, _ in cells)}
            rows = torch.stack([seen[picture][cell] for picture, cell in cells]).to(vectors)
            vectors = vectors.index_put((torch.as_tensor(tokens < 0, device=device),), rows)
        return {"inputs_embeds": vectors[None], "position_ids": torch.as_tensor(positions, device=device)[:, None]}

    @torch.no_grad()
    def _look(self, picture: Picture) -> Tensor:
        tower = self._tower()
        patches = picture.patches.to(tower.device, tower.dtype)
        return tower(patches, grid_thw=picture.grid.to(tower.device)).pooler_output
