"""Finds and opens a user's data: a file, a folder or glob of shards, or a URL."""

import glob
import gzip
import hashlib
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import urlsplit

import fsspec

from conf.errors import InputError
from modeling.folder.manifest import sha256

JSON = ".jsonl", ".ndjson", ".json"
FORMATS = *JSON, ".parquet", ".xlsx", ".csv", ".tsv"  # of the files that count as shards in a folder
SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation)?(?![a-z])")

Cells = list[tuple[str, object]]  # a row's values, each with its field's name as the file spells it


class Damaged(Cells):
    """Holds all that a row had, where its fields cannot be told apart and the rows after it can."""

    def __init__(self, cells: Cells, problem: str) -> None:
        super().__init__(cells)
        self.problem = problem


@dataclass(frozen=True)
class DataFile:
    name: str  # as the user gave it
    path: Path
    encoding: str = "utf-8"

    @property
    def format(self) -> str:
        """Returns the suffix, or the one before `.gz`."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def error(self, place: str, problem: str) -> InputError:
        return InputError(f"{self.name}, {place}: {problem}.")

    def shards(self) -> list["DataFile"]:
        """Returns the file itself, or those of the folder or glob, with part-2 before part-10."""
        if self.path.is_dir():
            inside = (path for path in self.path.iterdir() if path.is_file() and not path.name.startswith((".", "~$")))
            found = [replace(self, name=f"{self.name.rstrip('/')}/{path.name}", path=path) for path in inside]
            found = [shard for shard in found if shard.format in FORMATS]
            self._check_alike(found)
        elif self.path.exists():
            return [self]
        else:
            found = [replace(self, name=str(path), path=path) for path in _matches(self.path)]
        return sorted(found, key=lambda shard: re.sub(r"\d+", lambda digits: digits[0].zfill(20), shard.name))

    def hashes(self) -> dict[str, str]:
        """Returns the plain SHA-256 of each file, by its place.

        A folder of pictures gets one: that of the lines which `sha256sum` prints for its files, in sorted order.
        """
        place = public(self.name)
        if self.path.is_dir():
            files = sorted(path for path in self.path.rglob("*") if path.is_file())
            if not any(
                DataFile("", x).format in FORMATS and x.stem != "metadata" for x in files if x.parent == self.path
            ):
                lines = b"".join(f"{sha256(x)}  ".encode() + bytes(x.relative_to(self.path)) + b"\n" for x in files)
                return {place: hashlib.sha256(lines).hexdigest()}
        if "://" not in self.name:
            return {str(shard.path.absolute()): sha256(shard.path) for shard in self.shards()}
        return {place if x is self else f"{place} ({x.path.name})": sha256(x.path) for x in self.shards()}

    def _check_alike(self, shards: list["DataFile"]) -> None:
        if not shards:
            raise InputError(f"{self.name} holds no {', '.join(FORMATS)} file.")
        splits = {split for shard in shards for split in SPLIT_NAME.findall(shard.path.name.lower())[-1:]}
        for sorts in (sorted({shard.format for shard in shards}), sorted(splits)):
            if sorts[1:]:
                glob = f"{self.name.rstrip('/')}/*{sorts[0]}*"
                raise InputError(f"{self.name} holds {' and '.join(sorts)} files: pick some by a glob, as in '{glob}'.")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yields the file's bytes, unpacked. It also words the errors of decoding them."""
        try:
            with (gzip.open if self.path.suffix.lower() == ".gz" else open)(self.path, "rb") as file:
                yield file  # type: ignore[misc]
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.name} is not a whole gzip file ({error}): pack or fetch it again.") from None
        except UnicodeError:
            raise InputError(
                f"{self.name} is not {self.encoding.upper()}: save it as UTF-8 ('CSV UTF-8' in Excel), "
                "or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
            ) from None


def public(name: str) -> str:
    """Returns a file's whole path, or its URL without a password or a signed query."""
    if "://" not in name:
        return str(Path(name).expanduser().absolute())
    parts = urlsplit(name)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


def _matches(pattern: Path) -> list[Path]:
    return [path for path in map(Path, glob.glob(str(pattern), recursive=True)) if path.is_file()]  # noqa: PTH207


@contextmanager
def fetched(name: str, encoding: str = "utf-8") -> Iterator[DataFile]:
    """Yields local data that can be read more than once."""
    if "://" not in name:
        if not ((path := Path(name).expanduser()).exists() or _matches(path)):
            raise InputError(f"There is no file {name}.")
        yield DataFile(name, path, encoding)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = _download(name, Path(folder))
        except Exception as error:  # each file system has its own
            raise InputError(f"{name} could not be fetched: {type(error).__name__}: {error}.") from None
        yield DataFile(name, path, encoding)


def _download(url: str, folder: Path) -> Path:
    """Returns the file, folder or glob in `folder` that stands for the URL."""
    (filesystem, remote), parts = fsspec.url_to_fs(url), urlsplit(url)
    if parts.scheme in ("http", "https") or filesystem.isfile(remote):
        filesystem.get_file(remote, str(path := folder / f"data{''.join(PurePosixPath(parts.path).suffixes[-2:])}"))
        return path
    is_folder = filesystem.isdir(remote)
    listed = filesystem.glob(f"{remote.rstrip('/')}/*" if is_folder else remote, detail=True)
    if not (files := [name for name, info in listed.items() if info["type"] == "file"]):
        raise FileNotFoundError("no file has that name")
    for index, name in enumerate(sorted(files)):  # files of a glob may have the same name in different folders
        prefix = "" if is_folder else f"{index}-"
        filesystem.get_file(name, str(folder / (prefix + PurePosixPath(name).name)))
    return folder if is_folder else folder / "*"
