"""What a chat model sends back, whole or as a stream. Nothing here needs torch."""

from dataclasses import dataclass, field

from modeling.kinds.request import Piece


@dataclass(frozen=True)
class Logprob:
    token: str
    logprob: float | None  # the first token of an echoed prompt has none


@dataclass(frozen=True)
class SampledToken(Logprob):
    top_logprobs: list[Logprob]
    offset: int  # where its text starts in the reply


@dataclass(frozen=True)
class Call:
    index: int  # among the calls of its reply
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Delta:
    """Holds what one reply has gained since its last piece. For a request that is not streamed, that is all of it."""

    index: int
    text: str
    logprobs: list[SampledToken] | None
    finish_reason: str | None
    thoughts: str = ""
    calls: tuple[Call, ...] = ()  # each comes whole


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(default=0, compare=False)  # of the prompt; the same reply may find more or fewer
    reasoning_tokens: int = 0  # of the completion

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Candidate:
    text: str
    score: float


@dataclass(frozen=True)
class ChatPiece(Piece):
    choices: list[Delta]
    usage: Usage  # so far
    is_whole: bool = False  # no further piece will come
    candidates: list[Candidate] | None = None  # every sample with its score, in the last piece and on request

    @property
    def is_last(self) -> bool:
        return self.is_whole
