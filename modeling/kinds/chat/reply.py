"""One sampled reply as it grows: its tokens, its text, and how much of that may be shown."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from modeling.backends.sampling import NOT_FINITE, Choice, Draw
from modeling.kinds.chat.pieces import Delta, Logprob, SampledToken
from modeling.kinds.chat.request import ChatRequest
from modeling.tree.packing import Path

CONTEXT = 4  # of a continued prompt's tokens, for a decoder that drops the space before its first word


class Reply:
    def __init__(
        self, request: ChatRequest, random: np.random.Generator, tokenizer: Tokenizer, ends: Collection[int]
    ) -> None:
        self._request, self._random, self._tokenizer, self._ends = request, random, tokenizer, ends
        context = list(request.prompt[-CONTEXT:]) if request.continues_text else []
        self._decoder = DecodeStream(context, skip_special_tokens=True)
        self._counts: Counter[int] = Counter()
        self._logprobs: list[SampledToken] = []  # of the tokens not yet shown
        self._shown = 0  # characters
        self._uniform = random.random()  # for the next token, however often a failed step asks for it
        self.tokens: list[int] = []
        self.text = ""
        self.log_likelihood = 0.0  # only counted where the request needs it
        self.finish_reason: str | None = None

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def path(self) -> Path:
        return self._request.prompt + tuple(self.tokens)

    def draw(self) -> Draw:
        """Returns what the sampler needs for the next token."""
        request = self._request
        top_logprobs = 0 if request.logprobs is None and request.is_ranked else request.logprobs
        return Draw(request.sampling, self._counts, self._uniform, top_logprobs, request.prompt)

    def extend(self, choice: Choice) -> None:
        request, token = self._request, choice.token
        if token == NOT_FINITE:
            raise FloatingPointError("The model's logits are not finite.")
        self.tokens.append(token)
        self._counts[token] += 1
        self._uniform = self._random.random()
        self.log_likelihood += choice.logprob
        if token in self._ends:
            self.finish_reason = "stop"
            return
        if request.logprobs is not None:
            likeliest = [Logprob(self._text_of(id), logprob) for id, logprob in choice.top_logprobs]
            self._logprobs.append(SampledToken(self._text_of(token), choice.logprob, likeliest, len(self.text)))
        known = len(self.text)
        self.text += self._decoder.step(self._tokenizer, token) or ""
        found = (self.text.find(stop, max(0, known - len(stop))) for stop in request.stop)
        if stops := [at for at in found if at >= 0]:
            self.text, self.finish_reason = self.text[: min(stops)], "stop"
        elif self.length >= request.max_tokens:
            self.finish_reason = "length"

    def _text_of(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)

    def delta(self, index: int) -> Delta:
        """Returns what has not been shown yet. An ending that may turn out to be a stop string is held back."""
        end = len(self.text) - (0 if self.finish_reason else self._undecided())
        text, self._shown = self.text[self._shown : end], end
        everything = self.finish_reason == "length"  # its last tokens may be part of a character
        due = [entry for entry in self._logprobs if entry.offset < end or everything]
        del self._logprobs[: len(due)]
        logprobs = None if self._request.logprobs is None else due
        return Delta(index, text, logprobs, self.finish_reason)

    def _undecided(self) -> int:
        starts = (stop[:size] for stop in self._request.stop for size in range(1, len(stop)))
        return max((len(start) for start in starts if self.text.endswith(start)), default=0)
