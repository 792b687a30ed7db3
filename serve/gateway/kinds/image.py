"""OpenAI's route for pictures."""

import secrets
from typing import Literal

from pydantic import ConfigDict, Field

from modeling.kinds.image.request import MAX_IMAGES, MAX_SEED, ImageBody
from serve.gateway.kinds.base import InferenceRequest


class ImagesRequest(InferenceRequest):
    model_config = ConfigDict(extra="forbid")  # what is not supported is refused by name
    route = "/v1/images/generations"
    operation = "draw"
    description = "Pictures for a prompt, as PNG."
    prompt: str
    n: int | None = Field(None, ge=1, le=MAX_IMAGES)
    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Of the first picture; the next get the next ones.")
    size: str | None = Field(None, description="The model's own, or `auto`.")
    response_format: Literal["b64_json"] | None = None
    output_format: Literal["png"] | None = None
    quality: Literal["auto", "standard"] | None = None
    stream: Literal[False] | None = None

    def body(self) -> ImageBody:
        seed = secrets.randbits(32) if self.seed is None else self.seed
        return {"prompt": self.prompt, "n": self.n or 1, "seed": seed, "size": self.size or "auto"}
