"""`seatrial.json`: what a model folder is, where it came from, and the hash of each of its files."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from conf.body import Body
from conf.errors import InputError

FILE = "seatrial.json"
FORMAT_VERSION = 2  # from 2 on, a decision model may hold its questions, and a vector for each yes/no question
ENCODING_VERSION = 1  # of how text becomes tokens: a model only works with the one it was trained on


class Example(TypedDict):
    """Holds a request, and the numbers that the model gave for it when it was saved."""

    input: Body
    output: list[list[float]]


@dataclass(frozen=True)
class Manifest:
    kind: str
    base: str
    base_revision: str  # a commit on the hub, or the hash of a folder's weights
    data_hash: str | None = None
    examples: list[Example] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # name -> SHA-256
    format_version: int = FORMAT_VERSION
    encoding_version: int = ENCODING_VERSION

    def write(self, folder: Path) -> None:
        """Writes the manifest. Call it last, since it lists what `folder` holds now."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / FILE)
        files = {path.relative_to(folder).as_posix(): sha256(path) for path in paths}
        (folder / FILE).write_text(json.dumps(asdict(replace(self, files=files)), indent=1))

    def verify(self, folder: Path) -> None:
        for name, digest in self.files.items():
            if not (folder / name).is_file() or sha256(folder / name) != digest:
                raise InputError(f"{folder / name} is missing or was altered: restore it from a good copy.")


def read_manifest(folder: Path) -> Manifest | None:
    """Returns the folder's manifest, or None for a folder that another tool wrote."""
    path = folder / FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        for key, ours in (("format_version", FORMAT_VERSION), ("encoding_version", ENCODING_VERSION)):
            if stored[key] > ours:
                raise InputError(f"{path} has {key} {stored[key]}, and this release reads {ours}: upgrade.")
        return Manifest(**stored)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}): restore it from a good copy.") from None


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
