"""A request's body becomes tokens and parameters, under a submission's defaults and limits."""

import bisect
from typing import Protocol, cast

from conf.body import Body
from conf.schema import ChatSettings
from modeling.backends.sampling import Sampling
from modeling.kinds.chat.defaults import Defaults
from modeling.kinds.chat.render import Renderer
from modeling.kinds.chat.request import ChatBody, ChatRequest, Messages, parse_messages
from modeling.kinds.chat.structure.asked import Asked
from modeling.kinds.chat.structure.shaping import Shaper
from modeling.kinds.request import RequestError, TooLongError
from modeling.tree.packing import Path


class Room(Protocol):
    """Says what an engine's memory holds, in tokens."""

    def room(self, samples: int, reply_tokens: int) -> int: ...

    def reply_room(self, samples: int, prompt_tokens: int) -> int: ...


class Encoder:
    def __init__(
        self, renderer: Renderer, engine: Room, shape: Shaper, settings: ChatSettings, defaults: Defaults
    ) -> None:
        self._renderer, self._engine, self._settings, self._defaults = renderer, engine, settings, defaults
        self._shape = shape

    def __call__(self, checked: Body) -> ChatRequest:
        body = cast(ChatBody, checked)  # the gateway has checked the types of its fields
        settings, positions = self._settings, self._renderer.max_positions
        n, asked = body.get("n", 1), body.get("max_tokens")
        if (samples := body.get("best_of", max(n, settings.best_of))) < n:
            raise RequestError(("best_of",), "must be at least n")
        reserved = asked or 0
        if not asked and settings.drop_old_messages:  # a shortened history leaves room for a reply of the usual length
            reserved = min(self._defaults.max_tokens, self._reply_room(samples, 0) // 2)
        reserved = 0 if asked == 0 else max(1, reserved)
        room = min(positions - reserved, self._engine.room(samples, reserved))
        if room < 1:
            most = max(0, self._reply_room(samples, 1))
            raise TooLongError(("max_tokens",), f"is too large: the model and chat.cache_mb have room for {most:,}")
        messages, prompt = self._prompt(body, form := Asked.of(body), min(room, settings.max_input_tokens or room))
        if not prompt:
            raise RequestError(("prompt",), "must not be empty")
        known = body.get("metadata", {}).get("reply")
        bias = {int(token): change for token, change in body.get("logit_bias", {}).items()}
        if max(bias, default=0) >= self._renderer.vocabulary:
            raise RequestError(("logit_bias",), f"must hold token ids below {self._renderer.vocabulary:,}")
        usual = min(max(self._defaults.max_tokens, body.get("min_tokens", 0)), self._reply_room(samples, len(prompt)))
        request = ChatRequest(
            prompt,
            usual if asked is None else asked,
            self._sampling(body),
            samples,
            n,
            seed=body["seed"] % 2**64 if "seed" in body else None,
            stop=tuple(filter(None, body.get("stop", self._defaults.stop))),
            logprobs=body.get("logprobs"),
            stream=body.get("stream", False),
            scores=body.get("return_scores", False),
            ignore_eos=body.get("ignore_eos", False),
            messages=messages,
            continues_text="prompt" in body,
            reference=(prompt + self._renderer.tokens(known))[:positions] if known else (),
            min_tokens=body.get("min_tokens", 0),
            bias=bias,
            echo=body.get("echo", False),
        )
        if request.min_tokens > request.max_tokens:
            raise RequestError(("min_tokens",), f"must be at most max_tokens, which is {request.max_tokens:,}")
        return request if "prompt" in body else self._shape(request, form)

    def _sampling(self, body: ChatBody) -> Sampling:
        defaults = self._defaults.sampling
        return Sampling(
            temperature=body.get("temperature", defaults.temperature),
            top_p=body.get("top_p", defaults.top_p),
            top_k=body.get("top_k", defaults.top_k),
            min_p=body.get("min_p", defaults.min_p),
            presence_penalty=body.get("presence_penalty", defaults.presence_penalty),
            frequency_penalty=body.get("frequency_penalty", defaults.frequency_penalty),
            repetition_penalty=body.get("repetition_penalty", defaults.repetition_penalty),
        )

    def _reply_room(self, samples: int, prompt_tokens: int) -> int:
        return min(self._renderer.max_positions - prompt_tokens, self._engine.reply_room(samples, prompt_tokens))

    def _prompt(self, body: ChatBody, form: Asked, limit: int) -> tuple[Messages, Path]:
        if "prompt" not in body:
            messages = parse_messages(body.get("messages"))
            renderer = self._renderer.using(form.variables)
            messages = _newest(renderer, messages, limit) if self._settings.drop_old_messages else messages
            return messages, renderer.prompt(messages, limit)
        if isinstance(prompt := body["prompt"], str):
            return [{"role": "user", "content": prompt}], self._renderer.raw(prompt, limit)
        if len(prompt) > limit:
            raise TooLongError(("prompt",), f"is too long: it has {len(prompt):,} tokens, with room for {limit:,}")
        if not all(0 <= token < self._renderer.vocabulary for token in prompt):
            raise RequestError(("prompt",), f"must hold token ids below {self._renderer.vocabulary:,}")
        return [{"role": "user", "content": self._renderer.tokenizer.decode(prompt)}], tuple(prompt)


def _newest(renderer: Renderer, messages: Messages, limit: int) -> Messages:
    """Returns the system's messages, and the others from the earliest of the user's that lets them fit."""

    def since(start: int) -> Messages:
        return [message for index, message in enumerate(messages) if index >= start or message["role"] == "system"]

    def fits(start: int) -> bool:
        try:
            return bool(renderer.prompt(since(start), limit))
        except TooLongError:
            return False

    starts = [0, *(index for index, message in enumerate(messages) if message["role"] == "user")]
    if fits(0):
        return messages
    first_that_fits = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return since(starts[first_that_fits])
