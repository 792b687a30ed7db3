"""One sampled reply as it grows: its tokens, its text, and how much of that may be shown."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from modeling.chat.request import ChatRequest
from modeling.chat.sampling import choose

CONTEXT = 4  # of a continued prompt's tokens, for a decoder that drops the space before its first word


class Reply:
    def __init__(
        self, request: ChatRequest, random: np.random.Generator, tokenizer: Any, ends: Collection[int]
    ) -> None:
        self._request, self._random, self._tokenizer, self._ends = request, random, tokenizer, ends
        context = list(request.prompt[-CONTEXT:]) if request.continues_text else []
        self._decoder = DecodeStream(context, skip_special_tokens=True)
        self._counts: Counter[int] = Counter()
        self._logprobs: list[dict[str, Any]] = []  # of the tokens not yet shown
        self._shown = 0  # characters
        self.path, self.text = request.prompt, ""
        self.log_likelihood = 0.0  # only counted where the request needs it
        self.finish_reason: str | None = None

    @property
    def length(self) -> int:
        return len(self.path) - len(self._request.prompt)

    def extend(self, logits: np.ndarray) -> None:
        request = self._request
        token = choose(logits, request.sampling, self._counts, self._random.random())
        self.path += (token,)
        self._counts[token] += 1
        if request.logprobs is not None or request.is_ranked:
            self._note_likelihood(token, logits)
        if token in self._ends:
            self.finish_reason = "stop"
            return
        known = len(self.text)
        self.text += self._decoder.step(self._tokenizer, token) or ""
        if stops := [at for stop in request.stop if (at := self.text.find(stop, max(0, known - len(stop)))) >= 0]:
            self.text, self.finish_reason = self.text[: min(stops)], "stop"
        elif self.length >= request.max_tokens:
            self.finish_reason = "length"

    def _note_likelihood(self, token: int, logits: np.ndarray) -> None:
        """Under the model itself, before any temperature, penalty or filter."""
        total = float(logits.max() + np.log(np.exp(np.maximum(logits - logits.max(), -80)).sum()))
        self.log_likelihood += float(logits[token]) - total

        def entry(id: int) -> dict[str, Any]:
            text = self._tokenizer.decode([id], skip_special_tokens=False)
            return {"token": text, "logprob": float(logits[id]) - total}

        if (count := self._request.logprobs) is not None and token not in self._ends:
            top = np.argpartition(-logits, min(count, len(logits) - 1))[:count]
            rivals = [entry(id) for id in top[np.argsort(-logits[top])].tolist()]
            self._logprobs.append(entry(token) | {"top_logprobs": rivals, "offset": len(self.text)})

    def news(self) -> dict[str, Any]:
        """What has not been shown yet. An ending that may turn out to be a stop string is held back."""
        end = len(self.text) - (0 if self.finish_reason else self._undecided())
        text, self._shown = self.text[self._shown : end], end
        everything = self.finish_reason == "length"  # its last tokens may be part of a character
        due = [entry for entry in self._logprobs if entry["offset"] < end or everything]
        del self._logprobs[: len(due)]
        logprobs = None if self._request.logprobs is None else due
        return {"text": text, "logprobs": logprobs, "finish_reason": self.finish_reason}

    def _undecided(self) -> int:
        starts = (stop[:size] for stop in self._request.stop for size in range(1, len(stop)))
        return max((len(start) for start in starts if self.text.endswith(start)), default=0)
