"""A request for pictures, as OpenAI's images route takes it. No tensors here."""

from dataclasses import dataclass
from typing import Any

from modeling.request import RequestError, TooLongError

MAX_IMAGES, MAX_PROMPT, MAX_SEED = 10, 4000, 2**53


@dataclass(frozen=True)
class ImageRequest:
    prompt: str
    seeds: range  # one for each picture
    tokens: int  # what a batch pays for it


def parse_request(body: dict[str, Any], size: int, patches: int) -> ImageRequest:
    prompt, count, seed = body.get("prompt"), body.get("n", 1), body.get("seed", 0)
    if not isinstance(prompt, str) or not prompt.strip():
        raise RequestError(("prompt",), "must be some text")
    if len(prompt) > MAX_PROMPT:
        raise TooLongError(("prompt",), f"is longer than {MAX_PROMPT:,} characters: shorten it")
    for name, value, low, high in (("n", count, 1, MAX_IMAGES), ("seed", seed, 0, MAX_SEED)):
        if not isinstance(value, int) or not low <= value <= high:
            raise RequestError((name,), f"must be a whole number from {low} to {high}")
    if body.get("size", "auto") not in ("auto", f"{size}x{size}"):
        raise RequestError(("size",), f"must be {size}x{size} for this model, or left out")
    return ImageRequest(prompt, range(seed, seed + count), count * patches)
