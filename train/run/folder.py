"""A run's folder, on a disk or on S3: its frozen plan, its logs and its results."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upath import UPath

from conf.errors import InputError
from conf.transfer import upload
from registry import runs
from train.run.records import StoredPlan

FORMAT_VERSION = 3  # from 2 on, rows are held out by their hash; from 3 on, a decision head is shaped by its rows
PLAN, RESULT, ERROR, METRICS = runs.PLAN, runs.RESULT, runs.ERROR, runs.METRICS
RECEIPTS, WORKERS = "receipts.jsonl", "workers.jsonl"
DATA, CHECKPOINTS, MODEL, TENSORBOARD = "data", "checkpoints", "model", "tensorboard"
CONTENTS = RESULT, ERROR, METRICS, RECEIPTS, WORKERS, DATA, CHECKPOINTS, MODEL, TENSORBOARD


class RunFolder:
    def __init__(self, location: str) -> None:
        self.is_local = "://" not in location
        self.location = str(Path(location).expanduser().absolute()) if self.is_local else location.rstrip("/")

    def __truediv__(self, name: str) -> UPath:
        # Other processes write here, so no listing may be remembered.
        options: dict[str, Any] = {} if self.is_local else {"use_listings_cache": False}
        return UPath(self.location, **options) / name

    def read(self, name: str) -> Any:
        """Returns the JSON in a file, or None if there is no such file."""
        try:
            return json.loads((self / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise InputError(f"{self / name} is damaged: {error}.") from None

    def read_plan(self) -> StoredPlan | None:
        plan = self.read(PLAN)
        if plan and plan["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self / PLAN} has format_version {plan['format_version']}: upgrade Seatrial.")
        return plan

    def write(self, name: str, value: object) -> None:
        with self.new_file(name) as path:
            path.write_text(json.dumps(value, indent=1))

    def read_log(self, name: str) -> list[Any]:
        """Returns the log's rows.

        A last line without its line break was cut by a crash, or is being written, and is left out.
        """
        lines = (self / name).read_bytes().split(b"\n")[:-1] if (self / name).exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{self / name} is damaged: {error}.") from None

    def append(self, name: str, rows: Iterable[Mapping[str, object]]) -> None:
        with (self / name).open("ab") as file:
            file.write(_lines(rows))
            if self.is_local:  # a checkpoint must never outlive the receipts of its steps
                file.flush()
                os.fsync(file.fileno())

    def rewrite_log(self, name: str, rows: Iterable[Mapping[str, object]]) -> None:
        with self.new_file(name) as path:
            path.write_bytes(_lines(rows))

    @contextmanager
    def new_file(self, name: str) -> Iterator[Path]:
        """Yields a local path whose contents become `name` all at once, or not at all."""
        target = self / name
        if not self.is_local:
            with tempfile.TemporaryDirectory() as scratch:
                yield (path := Path(scratch) / target.name)
                target.fs.put_file(str(path), target.path)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        writer = os.getpid() if name == ERROR else "partial"  # several workers may report an error at once
        path = Path(target.path).with_name(f".{target.name}.{writer}")
        try:
            yield path
            with path.open("rb") as file:
                os.fsync(file.fileno())
            path.replace(target.path)
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def new_folder(self, name: str) -> Iterator[Path]:
        """Yields an empty local folder that is, or on leaving becomes, the folder `name`."""
        target = self / name
        if target.exists():
            target.fs.rm(target.path, recursive=True)
        if self.is_local:
            target.mkdir(parents=True)
            yield Path(target.path)
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            upload(Path(scratch), target)

    @contextmanager
    def local(self, name: str) -> Iterator[Path]:
        """Yields the file or folder `name` itself, or a copy of it on this machine."""
        source = self / name
        if self.is_local:
            yield Path(source.path)
            return
        with tempfile.TemporaryDirectory() as scratch:
            source.fs.get(source.path, str(copy := Path(scratch) / source.name), recursive=True)
            yield copy


def _lines(rows: Iterable[Mapping[str, object]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
