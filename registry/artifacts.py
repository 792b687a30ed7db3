"""The model folders that replicas load: one for each submission, in a folder or on S3."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from upath import UPath

from conf.errors import CheckError
from conf.home import home
from conf.transfer import download, upload

MANIFEST = "seatrial.json"


def cache_root() -> Path:
    """Returns the folder with this node's copies of remote artifacts."""
    return Path(os.environ.get("SEATRIAL_CACHE") or home() / "cache")


def clear_cache(ids: Collection[str]) -> None:
    for path in cache_root().glob("*"):
        if path.name in ids:
            shutil.rmtree(path, ignore_errors=True)


class Artifacts:
    """Submissions share no files, so removing one never harms another."""

    def __init__(self, location: str) -> None:
        self.is_local = "://" not in location
        self._root = UPath(location) if self.is_local else UPath(location, use_listings_cache=False)

    def _local(self, id: str) -> Path:
        return (Path(self._root.path) if self.is_local else cache_root()) / id / "model"

    @contextmanager
    def creating(self, id: str) -> Iterator[Path]:
        """Yields the path at which to write the model folder. Whatever an earlier attempt left is gone."""
        self.remove(id)
        clear_cache([id])
        yield (folder := self._local(id))
        if not self.is_local:
            upload(folder, self._root / id / "model")

    def read(self, id: str, name: str) -> bytes:
        return (self._root / id / "model" / name).read_bytes()

    def fetch(self, id: str, manifest_hash: str) -> Path:
        """Returns the folder on this node, with every file's hash checked."""
        folder = self._local(id)
        if self.is_local:
            _verify(folder, manifest_hash)
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):
            try:
                _verify(folder, manifest_hash)
            except CheckError:  # not cached yet, cut short, or damaged since
                shutil.rmtree(folder, ignore_errors=True)
                download(self._root / id / "model", folder)
                _verify(folder, manifest_hash)
        return folder

    def ids(self) -> set[str]:
        if self.is_local:
            return {path.name for path in self._root.glob("*")}
        # Some S3 servers go on listing a prefix that has no object left.
        return {Path(key).relative_to(self._root.path).parts[0] for key in self._root.fs.find(self._root.path)}

    def remove(self, id: str) -> None:
        if self.is_local:
            shutil.rmtree(self._local(id).parent, ignore_errors=True)
        elif (self._root / id).exists():
            self._root.fs.rm((self._root / id).path, recursive=True)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _verify(folder: Path, manifest_hash: str) -> None:
    def check(name: str, expected: str) -> None:
        if not (folder / name).is_file() or file_hash(folder / name) != expected:
            raise CheckError(f"The stored file {name} is missing or was altered: submit the model again.")

    check(MANIFEST, manifest_hash)
    for name, expected in json.loads((folder / MANIFEST).read_bytes())["files"].items():
        check(name, expected)
