"""One sampled reply as it grows: its tokens, its text, and how much of that may be shown."""

import bisect
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from modeling.backends.sampling import CERTAIN, NOT_FINITE, Choice, Draw
from modeling.kinds.chat.drafts import Lookup
from modeling.kinds.chat.pieces import Delta, Logprob, SampledToken
from modeling.kinds.chat.request import ChatRequest
from modeling.kinds.chat.structure.constraint import Constraint
from modeling.kinds.chat.structure.reader import Reader
from modeling.tree.packing import Path

CONTEXT = 4  # of a continued prompt's tokens, for a decoder that drops the space before its first word


class Reply:
    def __init__(
        self,
        request: ChatRequest,
        random: np.random.Generator,
        tokenizer: Tokenizer,
        ends: Collection[int],
        constraint: Constraint | None = None,
    ) -> None:
        self._request, self._random, self._tokenizer, self.ends = request, random, tokenizer, ends
        self._constraint, self._reader = constraint, Reader(request.reading) if request.reading else None
        context = list(request.prompt[-CONTEXT:]) if request.continues_text else []
        self._decoder = DecodeStream(context, skip_special_tokens=not request.reading)
        self._counts: Counter[int] = Counter()
        self._logprobs: list[SampledToken] = []  # of the tokens not yet shown
        self._offsets: list[int] = []  # where each token's text starts
        self._shown = 0  # characters
        self._lookup = Lookup()
        self.uniform = random.random()  # for the next token, however often a failed step asks for it
        self.tokens: list[int] = []
        self.text = ""  # all of it, with any thoughts and calls
        self.log_likelihood = 0.0  # only counted where the request needs it
        self.finish_reason: str | None = None

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def path(self) -> Path:
        return self._request.prompt + tuple(self.tokens)

    @property
    def reasoning_tokens(self) -> int:
        return bisect.bisect_left(self._offsets, self._reader.thoughts_end) if self._reader else 0

    def begin(self, prompt: Sequence[Choice]) -> None:
        """Takes the choice of each token of the prompt after its first, where the request asks to have them echoed."""
        request = self._request
        if request.echo:
            decoder = DecodeStream(skip_special_tokens=False)
            for index, token in enumerate(request.prompt):
                if request.logprobs is not None:
                    self._note(token, prompt[index - 1] if index else None)
                self.text += decoder.step(self._tokenizer, token) or ""
        if not request.max_tokens:
            self.finish_reason = "length"

    def draw(self) -> Draw:
        """Returns what the sampler needs for the next token."""
        request, bias = self._request, self._request.bias
        if self.length < request.min_tokens:
            bias = bias | dict.fromkeys(self.ends, -CERTAIN)
        allowed = self._constraint.allowed() if self._constraint else None
        top_logprobs = request.reported_logprobs
        return Draw(request.sampling, self._counts, self.uniform, top_logprobs, request.prompt, bias, allowed)

    def draft(self, most: int) -> Path:
        """Guesses up to so many next tokens. It leaves room for the one that is sampled after them."""
        if (most := min(most, self._request.max_tokens - self.length - 1)) < 1:
            return ()
        if self._constraint and (forced := self._constraint.forced()):
            return tuple(forced[:most])
        known = len(self._lookup) - len(self._request.prompt)
        self._lookup.extend(self.path if known < 0 else tuple(self.tokens[known:]))
        return self._lookup.guess(most)

    def extend(self, choice: Choice) -> None:
        request, token, known = self._request, choice.token, len(self.text)
        if token == NOT_FINITE:
            raise FloatingPointError("The model's logits are not finite.")
        if self._constraint:
            self._constraint.advance(token)
        self.tokens.append(token)
        self._offsets.append(known)
        self._counts[token] += 1
        self.uniform = self._random.random()
        self.log_likelihood += choice.logprob
        # Evaluation tools count on an echo's last entry being that of the one token that they asked for.
        if request.logprobs is not None and (request.echo or token not in self.ends):
            self._note(token, choice)
        if token in self.ends:
            self.finish_reason = "stop"
            return
        if not (request.reading and token in request.reading.hidden):
            self.text += self._decoder.step(self._tokenizer, token) or ""
        found = (self.text.find(stop, max(self._open_from(), known - len(stop) + 1)) for stop in request.stop)
        if self.length > request.min_tokens and (stops := [at for at in found if at >= 0]):
            self.text, self.finish_reason = self.text[: min(stops)], "stop"
        elif self.length >= request.max_tokens:
            self.finish_reason = "length"

    def _open_from(self) -> int:
        """Returns the place in the text before which no stop string counts."""
        first = self._request.min_tokens
        return self._offsets[first] if first < self.length else len(self.text)

    def _note(self, token: int, choice: Choice | None) -> None:
        likeliest = [Logprob(self._text_of(id), logprob) for id, logprob in choice.top_logprobs] if choice else []
        logprob = choice.logprob if choice else None
        self._logprobs.append(SampledToken(self._text_of(token), logprob, likeliest, len(self.text)))

    def _text_of(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)

    def delta(self, index: int) -> Delta:
        """Returns what has not been shown yet. An ending that may turn out to be a stop string is held back."""
        request, finish_reason = self._request, self.finish_reason
        end = len(self.text) - (0 if finish_reason else self._undecided())
        text, self._shown = self.text[self._shown : end], end
        # Its last tokens may be part of a character.
        everything = finish_reason == "length" or (finish_reason and request.echo)
        due = [entry for entry in self._logprobs if entry.offset < end or everything]
        del self._logprobs[: len(due)]
        logprobs = None if request.logprobs is None else due
        if not self._reader:
            return Delta(index, text, logprobs, finish_reason)
        parts = self._reader.read(text, finish_reason)
        if finish_reason == "stop" and self._reader.calls:
            finish_reason = "tool_calls"
        return Delta(index, parts.content, logprobs, finish_reason, parts.thoughts, tuple(parts.calls))

    def _undecided(self) -> int:
        starts, since = (stop[:size] for stop in self._request.stop for size in range(1, len(stop))), self._open_from()
        return max((len(start) for start in starts if self.text.endswith(start, since)), default=0)
