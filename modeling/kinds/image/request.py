"""A request for pictures, as OpenAI's images route takes it. No tensors here."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

from conf.body import Body
from modeling.kinds.request import Piece, RequestError, TooLongError

MAX_IMAGES, MAX_PROMPT, MAX_SEED = 10, 4000, 2**53


class ImageBody(TypedDict):
    """Holds a request as JSON holds it."""

    prompt: str
    seed: int
    n: NotRequired[int]
    size: NotRequired[str]


@dataclass(frozen=True)
class Picture:
    b64_json: str  # a PNG
    x_seed: int


@dataclass(frozen=True)
class ImageReply(Piece):
    created: int
    size: str
    output_format: str
    data: list[Picture]


@dataclass(frozen=True)
class ImageRequest:
    prompt: str
    seeds: range  # one for each picture
    tokens: int  # what a batch pays for it


def parse_request(body: Body, size: int, patches: int) -> ImageRequest:
    prompt = body.get("prompt")
    if not isinstance(prompt, str) or not prompt.strip():
        raise RequestError(("prompt",), "must be some text")
    if len(prompt) > MAX_PROMPT:
        raise TooLongError(("prompt",), f"is longer than {MAX_PROMPT:,} characters: shorten it")
    count = _whole_number("n", body.get("n", 1), 1, MAX_IMAGES)
    seed = _whole_number("seed", body.get("seed", 0), 0, MAX_SEED)
    if body.get("size", "auto") not in ("auto", f"{size}x{size}"):
        raise RequestError(("size",), f"must be {size}x{size} for this model, or left out")
    return ImageRequest(prompt, range(seed, seed + count), count * patches)


def _whole_number(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, int) or not low <= value <= high:
        raise RequestError((name,), f"must be a whole number from {low} to {high}")
    return value
