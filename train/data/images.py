"""Pictures with their prompts, and prompts alone."""

import base64
import gzip
import io
import itertools
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from conf.errors import InputError
from modeling.kinds.image.request import ImageBody
from modeling.kinds.samples import FILES
from train.data.files import FORMATS, DataFile
from train.data.records import Record, read_records
from train.data.staging import Row

SUFFIXES = ".png", ".jpg", ".jpeg", ".webp", ".bmp"
PROMPT_COLUMNS = "prompt", "text", "caption", "label"
IDX_PICTURES, IDX_LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"

Found = Iterator[tuple[Record, str, Path | Image.Image]]


class PromptRow(Row):
    input: ImageBody


class PictureRow(PromptRow):
    picture: str  # a PNG in base64


def digits() -> str:
    try:
        return str(resources.files("sklearn.datasets.data") / "digits.csv.gz")
    except ImportError:
        raise InputError("The sample digits need Seatrial's images extra: install it, or set data.train.") from None


def read_pictures(file: DataFile, size: int, channels: int) -> Iterator[tuple[Record, PictureRow]]:
    """Yields each picture with its prompt, cropped to a square and scaled."""
    for seed, (record, prompt, picture) in enumerate(_find(file)):
        try:
            picture = ImageOps.exif_transpose(Image.open(picture)) if isinstance(picture, Path) else picture
            square = ImageOps.fit(picture.convert("L" if channels == 1 else "RGB"), (size, size))
            square.save(png := io.BytesIO(), "PNG")
        except (OSError, Image.DecompressionBombError) as error:
            raise record.error(f"its picture does not open ({error})") from None
        yield record, {"input": {"prompt": prompt, "seed": seed}, "picture": base64.b64encode(png.getvalue()).decode()}


def pixels(row: PictureRow) -> torch.Tensor:
    """Returns the picture as [channels, height, width], from -1 to 1."""
    values = np.atleast_3d(np.array(Image.open(io.BytesIO(base64.b64decode(row["picture"])))))
    return torch.from_numpy(values).permute(2, 0, 1) / 127.5 - 1


def read_prompts(file: DataFile, seeds: int) -> Iterator[tuple[Record, PromptRow]]:
    """Yields each prompt `seeds` times. No two rows have the same seed."""
    if file.path.is_dir() and not _holds_shards(file.path):
        raise InputError(f"{file.name} is a folder, and fusion reads prompts: train a teacher on it with flow first.")
    numbers = itertools.count()
    for record in read_records(file, PROMPT_COLUMNS):
        if file.path.name in FILES:  # a teacher's own samples, whose seeds are no mistake of the user's
            record.fields.read.add("seed")
        for _ in range(seeds):
            yield record, {"input": {"prompt": _prompt(record), "seed": next(numbers)}}


def _holds_shards(folder: Path) -> bool:
    return any(DataFile("", path).format in FORMATS and path.stem != "metadata" for path in folder.iterdir())


def _prompt(record: Record) -> str:
    if (column := next((name for name in PROMPT_COLUMNS if record.fields.get(name) is not None), None)) is None:
        raise record.error(f"it has none of the columns {', '.join(PROMPT_COLUMNS)}")
    return str(record.fields[column]).strip()


def _find(file: DataFile) -> Found:
    if file.path.name == "digits.csv.gz":
        table = np.loadtxt(file.path, delimiter=",")
        return _arrays(file, (table[:, :64].reshape(-1, 8, 8) * 255 / 16).round(), table[:, 64])
    if not file.path.is_dir():
        raise InputError(f"{file.name} is not a folder of pictures.")
    if (file.path / IDX_PICTURES).exists():
        pictures, labels = (gzip.decompress((file.path / name).read_bytes()) for name in (IDX_PICTURES, IDX_LABELS))
        shape = np.frombuffer(pictures, ">u4", 3, offset=4)
        return _arrays(file, np.frombuffer(pictures, "u1", offset=16).reshape(shape), np.frombuffer(labels, "u1")[8:])
    listing = next(iter(sorted(file.path.glob("metadata.*"))), None)
    return _listed(DataFile(str(listing), listing, file.encoding)) if listing else _unlisted(file.path, file.encoding)


def _arrays(file: DataFile, pictures: np.ndarray, labels: np.ndarray) -> Found:
    for number, (picture, label) in enumerate(zip(pictures, labels, strict=True), 1):
        yield Record(file.name, f"row {number}"), str(int(label)), Image.fromarray(picture.astype(np.uint8))


def _listed(listing: DataFile) -> Found:
    for record in read_records(listing, ("file_name", *PROMPT_COLUMNS)):
        if not record.fields.get("file_name"):
            raise record.error("it has no file_name")
        yield record, _prompt(record), listing.path.parent / str(record.fields["file_name"]).strip()


def _unlisted(folder: Path, encoding: str) -> Found:
    for path in sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES):
        if any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts):
            continue
        record, caption = Record(str(path)), path.with_suffix(".txt")
        if not caption.exists() and path.parent == folder:
            raise record.error(f"it has no prompt: write {caption.name}, or move it into a folder named for its label")
        if caption.exists():
            with DataFile(str(caption), caption, encoding).open() as data:
                yield record, data.read().decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n").strip(), path
        else:
            yield record, path.parent.name, path
