"""Distils next tokens, on text that the teacher writes itself and that no step sees twice."""

import random
from collections.abc import Iterator, Sequence
from typing import NotRequired, cast

import numpy as np
import torch
from torch import Tensor

from conf.schema import ChatSettings, Settings
from modeling.backends.base import Backend
from modeling.backends.sampling import Sampling
from modeling.folder.source import Source
from modeling.kinds.chat.model import ChatModel
from modeling.kinds.chat.output import OutputLayer
from modeling.kinds.chat.render import Renderer
from modeling.kinds.chat.request import ChatBody, ChatRequest, sample_request
from modeling.kinds.language import plain_paths
from modeling.kinds.lookup import uncached
from modeling.kinds.samples import FILES, PASSAGES, passages
from modeling.network.loading import Network
from modeling.tree.packing import Path
from train import distributed
from train.data import chats
from train.data.files import DataFile
from train.data.order import batch_at, share_out
from train.data.records import Record, read_records
from train.data.staging import Row
from train.recipes.base import DataSpec
from train.recipes.distil.base import DistilRecipe, check_base

WRITTEN_AT_ONCE = 64  # texts: generating is far quicker in large batches
OPENING_TOKENS = 4
REPLIES = 3  # one text in so many is a reply to its row. The others go on from a few tokens of a shipped passage.


class TextRow(Row):
    input: ChatBody
    path: NotRequired[Path]  # once the teacher has written it


def _read(file: DataFile) -> Iterator[tuple[Record, Row]]:
    for record in read_records(file, chats.COLUMNS):
        record.fields.read.update(("max_tokens", "metadata"))  # a model folder's own requests have these
        yield record, {"input": sample_request(chats.request_in(record, None)["messages"])}


def _prompt(renderer: Renderer, row: Row, settings: Settings) -> Path:
    return renderer.prompt(
        cast(TextRow, row)["input"]["messages"], renderer.max_positions - settings.distil.text_tokens
    )


class ChatDistilRecipe(DistilRecipe):
    kind = "chat"

    def __init__(self, settings: Settings, base: Source, backend: Backend) -> None:
        super().__init__(settings, base, backend)
        self._passages, self._written = plain_paths(base, passages()), dict[int | str, Path]()

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[Row]:
        renderer, own = Renderer(base), base.folder / FILES[0]
        sample = own if base.manifest and base.manifest.kind == ChatDistilRecipe.kind and own.exists() else PASSAGES
        return DataSpec(
            _read,
            lambda row: len(_prompt(renderer, row, settings)) + settings.distil.text_tokens,
            check_base(settings, base),
            ("codes",),
            lambda: {"train": str(sample)},
        )

    def student(self, network: Network, source: Source) -> ChatModel:
        head = OutputLayer(network.hf_model, network.backbone.backend, uncached("fp32"), plain=network.is_plain)
        return ChatModel(network, head, source, ChatSettings(), uncached("fp32"))

    def complete(self, batch: list[Row]) -> list[Row]:
        """A training row's text depends on its position alone, and a validation row's on its request."""
        keys = [row.get("position", str(row["input"])) for row in batch]
        if "position" not in batch[0]:
            self._written |= self._write(
                {key: row for key, row in zip(keys, batch, strict=True) if key not in self._written}
            )
        for position in (row["position"] for row in batch if "position" in row):
            if position not in self._written:
                self._write_ahead(position - position % WRITTEN_AT_ONCE)
        paths = [self._written.pop(key) if isinstance(key, int) else self._written[key] for key in keys]
        return [cast(Row, row | {"path": path}) for row, path in zip(batch, paths, strict=True)]

    def _write_ahead(self, first: int) -> None:
        rows = self.rows.read(batch_at(first, WRITTEN_AT_ONCE, len(self.rows), self.settings.train.seed))
        [mine] = share_out(len(rows), distributed.workers(), distributed.rank(), len(rows))
        self._written.update(
            distributed.pooled(lambda: list(self._write({first + int(x): rows[x] for x in mine}).items()))
        )

    def _write(self, rows: dict[int | str, Row]) -> dict[int | str, Path]:
        requests = []
        for key, row in rows.items():
            chance = random.Random(f"{self.settings.train.seed} {key}")
            passage = chance.choice(self._passages)
            start = chance.randrange(max(1, len(passage) - OPENING_TOKENS))
            is_reply = chance.randrange(REPLIES) == 0
            prompt = (
                _prompt(self.teacher.renderer, row, self.settings) if is_reply else passage[start:][:OPENING_TOKENS]
            )
            tokens, seed = self.settings.distil.text_tokens, chance.getrandbits(32)
            requests.append(ChatRequest(prompt, tokens, Sampling(), seed=seed, ignore_eos=not is_reply))
        self.teacher.engine.memory.clear()  # so that a resumed run computes the same
        return dict(zip(rows, (done.replies[0].path for done in self.teacher.generate(requests)), strict=True))

    def count(self, rows: Sequence[Row]) -> int:
        return sum(len(cast(TextRow, row)["path"]) - 1 for row in rows)

    def logits(self, model: ChatModel, rows: Sequence[Row]) -> Tensor:
        hidden = model.backbone([cast(TextRow, row)["path"][:-1] for row in rows])
        return model.head(hidden.states[torch.as_tensor(np.concatenate(hidden.rows), device=model.backbone.device)])
