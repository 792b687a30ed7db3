"""What a reply asks of the sampler, and what it gets back. No tensors here."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

NOT_FINITE = -1  # in place of a token, where the logits were not finite
GREEDY_BELOW = 1e-5  # a temperature
CERTAIN = 1e20  # a bias that outweighs any logit


@dataclass(frozen=True)
class Sampling:
    """The filters keep what transformers' warpers of the same names keep."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Draw:
    sampling: Sampling
    counts: Counter[int]  # of the reply's tokens so far
    uniform: float  # in [0, 1): it picks among the candidates, in the order of their ids
    top_logprobs: int | None = None  # how many of the likeliest tokens to report; None for no log-probabilities at all
    prompt: Collection[int] = ()
    bias: Mapping[int, float] = field(default_factory=dict)  # added to these tokens' logits
    allowed: bytes | None = None  # a byte for each token, which is 0 if it may not be drawn

    @classmethod
    def of_known(cls, token: int, top_logprobs: int | None) -> "Draw":
        """Returns a draw that can only give this token, and so reports its log-probability."""
        return cls(Sampling(temperature=0), Counter(), 0.0, top_logprobs, bias={token: CERTAIN})

    def repeated(self) -> list[int]:
        """Returns the tokens that `repetition_penalty` applies to."""
        return [] if self.sampling.repetition_penalty == 1 else list({*self.prompt, *self.counts})

    def penalties(self) -> dict[int, float]:
        """Returns what is taken off each token's logit."""
        costs = {token: -bias for token, bias in self.bias.items()}
        presence, frequency = self.sampling.presence_penalty, self.sampling.frequency_penalty
        if presence or frequency:
            costs |= {token: costs.get(token, 0) + presence + frequency * n for token, n in self.counts.items()}
        return costs


@dataclass(frozen=True)
class Choice:
    """Log-probabilities are under the model itself, before any temperature, penalty or filter."""

    token: int
    logprob: float = 0.0
    top_logprobs: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, each with its log-probability
