"""Puts a request's pictures among its tokens, each where its name stands in the state."""

import secrets
from dataclasses import dataclass, field, replace

from transformers import AddedToken, PreTrainedConfig, TokenizersBackend

from modeling.folder.source import Source
from modeling.kinds.decision import assets
from modeling.kinds.decision.request import Request, as_text
from modeling.kinds.request import RequestError
from modeling.network.vision import Picture, PictureEncoder, can_see
from modeling.tree.packing import Path


@dataclass(frozen=True)
class Shown:
    """Holds a request's pictures. Its state has a marker for each, which is one token until it is expanded."""

    pictures: list[Picture] = field(default_factory=list)
    tokens: dict[int, Path] = field(default_factory=dict)  # by marker

    def expand(self, path: Path) -> Path:
        return tuple(part for token in path for part in self.tokens.get(token, (token,))) if self.tokens else path


class PictureReader:
    def __init__(self, source: Source, config: PreTrainedConfig, tokenizer: TokenizersBackend) -> None:
        self._encode = PictureEncoder(source, config) if can_see(config) else None
        self._markers: dict[str, int] = {}
        if self._encode:  # no text can spell these markers, since nobody knows them
            texts = [f"<|{secrets.token_hex(16)}|>" for _ in range(assets.MAX_PICTURES)]
            tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts])
            self._markers = dict(zip(texts, tokenizer.convert_tokens_to_ids(texts), strict=True))

    def __call__(self, request: Request) -> tuple[Request, Shown]:
        """A picture whose name is not in the state goes before it."""
        if not request.assets:
            return request, Shown()
        if not self._encode:
            raise RequestError(("assets",), "cannot be read: this model takes text only")
        markers = dict(zip(request.assets, self._markers, strict=False))
        state = assets.renaming(markers)(request.state)
        uses = {marker: as_text(state).count(marker) for marker in markers.values()}
        if sum(uses.values()) > assets.MAX_PICTURES:
            raise RequestError(("state",), f"names a picture more than {assets.MAX_PICTURES} times: use longer names")
        if unnamed := "".join(marker for marker, count in uses.items() if not count):
            state = unnamed + state if isinstance(state, str) else [unnamed, state]
        pictures = {markers[name]: self._encode(assets.decode(name, asset)) for name, asset in request.assets.items()}
        tokens = {self._markers[marker]: self._encode.framed(picture) for marker, picture in pictures.items()}
        return replace(request, state=state, assets={}), Shown(list(pictures.values()), tokens)
