"""`lineage.json`: how a model was made. It travels with the model, so it outlasts the run."""

import json
from pathlib import Path
from typing import NotRequired, TypedDict

from conf.schema import StoredSettings
from modeling.folder.source import Source

FILE = "lineage.json"


class SplitOrigin(TypedDict):
    rows: int
    files: dict[str, str]  # each file's place, with the SHA-256 of its bytes


class Lineage(TypedDict):
    """Of a model that Seatrial did not train, or trained before format 2, it only has the base."""

    base: str
    base_revision: str
    run: NotRequired[str]
    settings: NotRequired[StoredSettings]
    changed: NotRequired[StoredSettings]
    data: NotRequired[dict[str, SplitOrigin]]


def write(lineage: Lineage, folder: Path) -> None:
    (folder / FILE).write_text(json.dumps(lineage, indent=1))


def of(source: Source) -> Lineage:
    if source.manifest and FILE in source.manifest.files:
        return json.loads((source.folder / FILE).read_bytes())
    origin = source.manifest or source
    return {"base": origin.base, "base_revision": origin.base_revision}
