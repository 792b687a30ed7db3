"""Follows a reply through its grammar with llguidance, and says which tokens may come next."""

import functools
import re
import time
from collections.abc import Collection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from modeling.kinds.chat.render import Renderer
from modeling.kinds.request import RequestError

MAX_STEP_S = 0.25  # of CPU time for one token, during which the other replies wait
KEPT_GRAMMARS = 32


class Constraint:
    def __init__(self, matcher: LLMatcher, field: str, allowed: bytes | None = None) -> None:
        self._matcher, self._field, self._allowed = matcher, field, allowed

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._field, self._allowed)

    def allowed(self) -> bytes:
        """Returns a byte for each token, which is 0 if it may not come next. Raises RequestError."""
        if self._allowed is None:
            began, allowed = time.thread_time(), self._matcher.compute_logit_bias()
            if self._matcher.is_error():
                cause = re.sub(r"^at \S+ |\n +1 \|.*|<non-verbose/>", "", self._matcher.get_error(), flags=re.DOTALL)
                cause = "no JSON fits it" if cause.startswith("NoExtension") else " ".join(cause.split())[:300]
                raise RequestError((self._field,), f"has a schema that is not supported: {cause}")
            if time.thread_time() - began > MAX_STEP_S:
                raise RequestError((self._field,), "has a schema that takes too long to follow: simplify its patterns")
            self._allowed = allowed
        return self._allowed

    def advance(self, token: int) -> None:
        self._allowed = None
        if not self._matcher.consume_token(token):
            raise RuntimeError(f"The reply has left its grammar: {self._matcher.get_error()}")

    def forced(self) -> list[int]:
        """Returns the tokens of the text that must come next. The model may still spell it in others."""
        return self._matcher.compute_ff_tokens()


class Compiler:
    def __init__(self, renderer: Renderer, ends: Collection[int]) -> None:
        self._renderer, self._ends = renderer, ends
        self.compile = functools.lru_cache(KEPT_GRAMMARS)(self._compile)

    @functools.cached_property
    def vocabulary(self) -> LLTokenizer | str:
        """Returns the tokens as llguidance needs them, or why it cannot have them.

        Making them stops all of Python's threads for up to a second, so a replica asks before it serves.
        """
        core = self._renderer.tokenizer.backend_tokenizer
        size = max(self._renderer.vocabulary, core.get_vocab_size())
        try:
            return _vocabulary(core.to_str(), size, tuple(sorted(self._ends))) if self._ends else "it has no end token"
        except ValueError as error:
            return " ".join(str(error).split())[:100]

    def _compile(self, grammar: str, field: str) -> Constraint:
        """Other threads run meanwhile. Copy the result for each reply."""
        if isinstance(self.vocabulary, str):
            raise RequestError((field,), f"cannot be enforced with this model's tokenizer: {self.vocabulary}")
        limits = LLParserLimits(verbose_errors=False)
        (constraint := Constraint(LLMatcher(self.vocabulary, grammar, log_level=0, limits=limits), field)).allowed()
        return constraint


@functools.lru_cache(2)  # the adapters of one base have the same
def _vocabulary(tokenizer: str, size: int, ends: tuple[int, ...]) -> LLTokenizer:
    return LLTokenizer(tokenizer, n_vocab=size, eos_token=list(ends))
