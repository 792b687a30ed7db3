"""What a chat model sends back, whole or as a stream. Nothing here needs torch."""

from dataclasses import dataclass

from modeling.kinds.request import Piece


@dataclass(frozen=True)
class Logprob:
    token: str
    logprob: float


@dataclass(frozen=True)
class SampledToken(Logprob):
    top_logprobs: list[Logprob]
    offset: int  # where its text starts in the reply


@dataclass(frozen=True)
class Delta:
    """Holds what one reply has gained since its last piece. For a request that is not streamed, that is all of it."""

    index: int
    text: str
    logprobs: list[SampledToken] | None
    finish_reason: str | None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class Candidate:
    text: str
    score: float


@dataclass(frozen=True)
class ChatPiece(Piece):
    choices: list[Delta]
    usage: Usage | None = None  # only the last piece has it
    candidates: list[Candidate] | None = None  # every sample with its score, in the last piece and on request

    @property
    def is_last(self) -> bool:
        return self.usage is not None
