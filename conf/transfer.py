"""Copies folders between this machine and any file system."""

from pathlib import Path

from upath import UPath


def upload(folder: Path, target: UPath) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        target.fs.put_file(str(path), (target / path.relative_to(folder).as_posix()).path)


def download(source: UPath, folder: Path) -> None:
    for key in source.fs.find(source.path):
        name = Path(key).relative_to(source.path)
        if ".." not in name.parts:  # an object's key may spell anything
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            source.fs.get_file(key, str(folder / name))
