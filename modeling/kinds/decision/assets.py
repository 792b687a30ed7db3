"""The pictures of a request. They come inline: no URL is ever fetched."""

import base64
import contextlib
import io
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypedDict

from PIL import Image, ImageOps

from modeling.kinds.request import RequestError, TooLongError

MAX_PICTURES = 8
MAX_PICTURE_BYTES = 8 << 20
MAX_PIXELS = 1 << 25
MAX_ASPECT = 200  # the image processor refuses more
FORMATS = "PNG", "JPEG", "WEBP", "GIF"
DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,", re.IGNORECASE)


class Asset(TypedDict):
    data_base64: str


def parse_assets(assets: object) -> dict[str, Asset]:
    """Checks each picture by its header alone. One may be given as System One's object, or as a data URL."""
    if not assets:
        return {}
    if not isinstance(assets, dict) or len(assets) > MAX_PICTURES or "" in assets:
        raise RequestError(("assets",), f"must be an object with up to {MAX_PICTURES} pictures, each under a name")
    parsed = {name: _asset(name, given) for name, given in assets.items()}
    for name, asset in parsed.items():
        with _opened(name, asset):
            pass
    return parsed


def _asset(name: str, given: object) -> Asset:
    if isinstance(given, str) and (start := DATA_URL.match(given)):
        return {"data_base64": given[start.end() :]}
    if isinstance(given, dict) and isinstance(data := given.get("data_base64"), str):
        return {"data_base64": data}
    raise RequestError(("assets", name), "must hold the picture itself in base64, since no URL is fetched")


@contextlib.contextmanager
def _opened(name: str, asset: Asset) -> Iterator[Image.Image]:
    at = "assets", name
    too_many_pixels = TooLongError(at, f"has more than {MAX_PIXELS:,} pixels: scale it down")
    if len(asset["data_base64"]) * 3 // 4 > MAX_PICTURE_BYTES + 2:
        raise TooLongError(at, f"is larger than {MAX_PICTURE_BYTES >> 20} MiB: compress it or scale it down")
    try:
        with Image.open(io.BytesIO(base64.b64decode(asset["data_base64"])), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_many_pixels
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise RequestError(at, f"is more than {MAX_ASPECT} times as long as it is wide")
            yield image
    except Image.DecompressionBombError:
        raise too_many_pixels from None
    except (OSError, ValueError, SyntaxError):  # Pillow raises the last for a damaged PNG
        raise RequestError(at, f"is not a whole {', '.join(FORMATS[:-1])} or {FORMATS[-1]} picture in base64") from None


def decode(name: str, asset: Asset) -> Image.Image:
    with _opened(name, asset) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def renaming(names: Mapping[str, str]) -> Callable[[object], object]:
    """Returns what replaces these names in each string of a JSON value."""
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def rename(value: object) -> object:
        if isinstance(value, dict):
            return {key: rename(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(rename, value))
        return pattern.sub(lambda found: names[found[0]], value) if isinstance(value, str) else value

    return rename
