"""Distils a decision model's answers. Its rows need no labels."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from conf.errors import InputError
from conf.schema import Settings
from modeling.folder.source import Source
from modeling.kinds.decision.encoder import Encoder
from modeling.kinds.decision.model import DecisionModel
from modeling.kinds.lookup import uncached
from modeling.kinds.samples import FILES
from modeling.network.loading import Network
from train.data import decisions
from train.data.files import DataFile
from train.data.records import Record, read_records
from train.data.staging import Row, by_input
from train.data.tables import column_key
from train.recipes.base import DataSpec
from train.recipes.distil.base import DistilRecipe, check_base


class DecisionDistilRecipe(DistilRecipe):
    kind = "decision"

    @staticmethod
    def data_spec(settings: Settings, base: Source) -> DataSpec[Row]:
        encode = Encoder(base)

        def read(file: DataFile) -> Iterator[tuple[Record, Row]]:
            column, labels = settings.data.text_column, [*map(column_key, encode.trained.questions)]
            for record in read_records(file, (*decisions.TEXT_COLUMNS, "questions", column_key(column or "text"))):
                if record.given("questions"):
                    yield record, {"input": decisions.request_in(record).to_json()}
                else:
                    yield record, {"input": {"state": decisions.state_in(record, column, labels)}}

        def sample() -> dict[str, str]:
            if not (own := base.folder / FILES[0]).exists():
                raise InputError(f"{base.base} brings no requests: name a file of them with data.train=FILE.")
            return {"train": str(own)}

        return DataSpec(read, by_input(encode), check_base(settings, base), ("codes",), sample)

    def student(self, network: Network, source: Source) -> DecisionModel:
        model = DecisionModel(network, source, uncached("fp32"))
        model.head.requires_grad_(False)
        return model

    def count(self, rows: Sequence[Row]) -> int:
        return sum(len(self.model.encode(row["input"]).asked) for row in rows)

    def logits(self, model: DecisionModel, rows: Sequence[Row]) -> Tensor:
        return model([model.encode(row["input"]) for row in rows]).logits.float()
