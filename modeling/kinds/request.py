"""What requests and replies have in common for every kind of model. Nothing here needs torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from conf.errors import InputError


class TokenCounts(NamedTuple):
    input: int = 0
    output: int = 0
    cached: int = 0  # of the input: those that the prefix cache held
    stored: int = 0  # of the input: those that it took in


@dataclass(frozen=True)
class Piece:
    """Holds a reply, or one part of a streamed reply. Each kind has a subclass with its own fields."""

    counts: TokenCounts = field(default=TokenCounts(), kw_only=True, compare=False)  # of the request, in its last piece

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "counts"}

    @property
    def is_last(self) -> bool:
        return True


class RequestError(InputError):
    """Reports a fault in a request. `location` is the way to the faulty field."""

    def __init__(self, location: tuple[str, ...], problem: str) -> None:
        super().__init__(location, problem)
        self.location, self.problem = location, problem

    def __str__(self) -> str:
        return f"{'.'.join(self.location)} {self.problem}"


class TooLongError(RequestError):
    """Input is never cut: a server refuses it, and training leaves the row out and says so."""
