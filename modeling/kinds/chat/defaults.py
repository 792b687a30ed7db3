"""A model's own settings for generation: the defaults of a request, and the tokens that end a reply."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from conf.errors import InputError
from conf.schema import ChatSettings
from modeling.backends.sampling import Sampling
from modeling.folder.source import GENERATION_CONFIG, Source
from modeling.kinds.chat.render import Renderer

MAX_TOKENS = 1024

Item = TypeVar("Item")


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling
    max_tokens: int
    stop: tuple[str, ...]


class GenerationConfig:
    """Reads `generation_config.json`. Only what it states counts, and none of transformers' own defaults."""

    def __init__(self, source: Source) -> None:
        self._path = source.folder_with(GENERATION_CONFIG) / GENERATION_CONFIG
        try:
            self._values = dict(json.loads(self._path.read_bytes())) if self._path.exists() else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{self._path} is damaged ({error}): restore it from a good copy.") from None

    def defaults(self, settings: ChatSettings) -> Defaults:
        """Returns `settings`, with the model's own value for each that is unset."""
        is_greedy = settings.temperature is None and self._values.get("do_sample") is False
        sampling = Sampling(
            temperature=0 if is_greedy else self._number(settings.temperature, "temperature", 1),
            top_p=self._number(settings.top_p, "top_p", 1, high=1),
            top_k=max(0, int(self._number(settings.top_k, "top_k", 0, low=-1))),
            min_p=self._number(settings.min_p, "min_p", 0, high=1),
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            repetition_penalty=self._number(settings.repetition_penalty, "repetition_penalty", 1, low=0.1),
        )
        max_tokens = int(self._number(settings.max_tokens, "max_new_tokens", MAX_TOKENS, low=1))
        stop = self._several("stop_strings", str) if settings.stop is None else settings.stop
        return Defaults(sampling, max_tokens, tuple(stop))

    def end_tokens(self, renderer: Renderer) -> list[int]:
        """Returns those that the model and its tokenizer name, and the one that ends a turn in its template."""
        named = self._several("eos_token_id", int) or _as_list(renderer.configured_ends)
        ends = *named, renderer.tokenizer.eos_token_id, renderer.end_of_turn()
        return [token for token in dict.fromkeys(ends) if token is not None]

    def write(self, renderer: Renderer, folder: Path) -> None:
        """Writes it with all end tokens, so that other servers stop where Seatrial does."""
        values = self._values | {"eos_token_id": self.end_tokens(renderer) or None}
        values.pop("_from_model_config", None)  # or transformers may take config.json's tokens again
        (folder / GENERATION_CONFIG).write_text(json.dumps(values, indent=2))

    def _number(self, setting: float | None, key: str, default: float, low: float = 0, high: float = math.inf) -> float:
        value = next(value for value in (setting, self._values.get(key), default) if value is not None)
        if not (isinstance(value, int | float) and math.isfinite(value) and low <= value <= high):
            raise InputError(f"{self._path} has {key}={value}, which is not valid: correct or remove it.")
        return value

    def _several(self, key: str, kind: type[Item]) -> list[Item]:
        if not all(isinstance(item, kind) for item in _as_list(self._values.get(key))):
            raise InputError(f"{self._path} has {key}={self._values[key]}, which is not valid: correct or remove it.")
        return _as_list(self._values.get(key))


def _as_list(value: Item | list[Item] | None) -> list[Item]:
    return value if isinstance(value, list) else [] if value is None else [value]
