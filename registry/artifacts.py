"""The model folders that replicas load: one for each submission, in a folder or on S3."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from upath import UPath

from conf.errors import CheckError, OutageError, shortage
from conf.home import home
from conf.transfer import download, upload
from registry.lease import check_leases

MANIFEST = "seatrial.json"
STORAGE_AWAY = "The artifact storage is away"  # by these words an outage is known in what Serve says of a replica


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
            check_leases()
            with reaching_storage():
                upload(folder, self._root / id / "model")

    def read(self, id: str, name: str) -> bytes:
        if (content := self.read_if_there(id, name)) is None:
            raise _missing(name)
        return content

    def read_if_there(self, id: str, name: str) -> bytes | None:
        with reaching_storage(), contextlib.suppress(FileNotFoundError):
            return (self._root / id / "model" / name).read_bytes()
        self.check_root()
        return None

    def fetch(self, id: str, manifest_hash: str) -> Path:
        """Returns the folder on this node, with every file's hash checked."""
        folder = self._local(id)
        if self.is_local:
            self.check_root()
            with reaching_storage():
                _verify(folder, manifest_hash)
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):
            try:
                _verify(folder, manifest_hash)
            except CheckError:  # not cached yet, cut short, or damaged since
                shutil.rmtree(folder, ignore_errors=True)
                with reaching_storage():
                    download(self._root / id / "model", folder)
                _verify(folder, manifest_hash)
        return folder

    def ids(self) -> set[str]:
        with reaching_storage():
            return {Path(key).relative_to(self._root.path).parts[0] for key in self._contents(self._root)}

    def remove(self, id: str) -> None:
        """Raises CheckError if anything is left. s3fs says nothing of the objects that it may not delete."""
        check_leases()
        with reaching_storage():
            if self.is_local:
                shutil.rmtree(self._local(id).parent, ignore_errors=True)
            elif self._contents(self._root / id):
                self._root.fs.rm((self._root / id).path, recursive=True)
            if left := self._contents(self._root / id):
                raise CheckError(f"{left[0]} could not be deleted: check the right to delete there.")

    def is_reachable(self) -> bool:
        try:
            self.check_root()
            self.ids()
        except CheckError:
            return False
        return True

    def _contents(self, folder: UPath) -> list[str]:
        if self.is_local:
            return [path.path for path in folder.glob("*")]
        # Some S3 servers go on listing a prefix that has no object left, so there only the objects count.
        return [key for key, found in folder.fs.find(folder.path, detail=True).items() if found["type"] == "file"]

    def check_root(self) -> None:
        """Takes a missing root for a disk that is not mounted, since Seatrial never removes it."""
        with reaching_storage():
            if self.is_local and not self._root.is_dir():
                raise OutageError(f"{STORAGE_AWAY}: there is no folder {self._root}. Mount it, or create it.")


@contextmanager
def reaching_storage() -> Iterator[None]:
    """Turns a failure to reach the storage into OutageError, and a refusal into CheckError."""
    try:
        yield
    except CheckError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise CheckError(f"The artifact storage refuses access, or has no such place: {error}.") from None
    except Exception as error:  # each file system's client has classes of its own
        if shortage(error):
            raise
        raise OutageError(f"{STORAGE_AWAY}: {error}".splitlines()[0]) from error


def _missing(name: str) -> CheckError:
    return CheckError(f"The stored file {name} is missing or was altered: submit the model again.")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _verify(folder: Path, manifest_hash: str) -> None:
    def check(name: str, expected: str) -> None:
        if not (folder / name).is_file() or file_hash(folder / name) != expected:
            raise _missing(name)

    check(MANIFEST, manifest_hash)
    for name, expected in json.loads((folder / MANIFEST).read_bytes())["files"].items():
        check(name, expected)
