"""Lets vLLM sample the tokens of a reply. Prompts, stop strings, tools and ranking stay Seatrial's own.

So it uses only `/v1/completions`, with token ids both ways, and a submission answers alike on either engine.
"""

import asyncio
import json
import sys
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import asdict
from typing import NotRequired, TypedDict

import aiohttp

from conf.schema import ChatSettings
from modeling.backends.sampling import GREEDY_BELOW, Choice
from modeling.folder.source import Source
from modeling.kinds.chat.engine import Generation
from modeling.kinds.chat.frontend import Frontend, Reward
from modeling.kinds.chat.pieces import ChatPiece
from modeling.kinds.chat.render import Renderer, Turn
from modeling.kinds.chat.reply import Reply
from modeling.kinds.chat.request import ChatRequest
from modeling.kinds.request import RequestError
from modeling.tree.packing import Path
from serve.replica.streaming import Listener
from serve.replica.vllm.process import MODEL_NAME, VllmProcess

LEAST_TOP_P = 1e-9  # vLLM refuses 0, which keeps only the likeliest token


class EngineLostError(Exception):
    """vLLM has ended, or broke off a reply."""


class Logprobs(TypedDict):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]  # by "token_id:N"


class Sampled(TypedDict):
    text: str
    finish_reason: str | None
    token_ids: NotRequired[list[int] | None]
    logprobs: NotRequired[Logprobs | None]


class Event(TypedDict):
    choices: list[Sampled]
    usage: NotRequired[dict[str, dict[str, int]] | None]


class Relay:
    """Stands for the model and for its engine. It must be made on the loop that uses it."""

    def __init__(
        self,
        vllm: VllmProcess,
        source: Source,
        settings: ChatSettings,
        positions: int | None,
        reward: Reward | None,
        thread: ThreadPoolExecutor,
    ) -> None:
        self._vllm, self._thread, self._loop = vllm, thread, asyncio.get_running_loop()
        self.renderer = Renderer(source, settings.template)
        self.renderer.max_positions = min(self.renderer.max_positions, positions or sys.maxsize)
        self.frontend = Frontend(source, self.renderer, self, settings, reward)
        self.generation = self.frontend.generation

    def room(self, samples: int, reply_tokens: int) -> int:
        """vLLM holds any prompt that it has positions for, with the one token that it must add."""
        return self.renderer.max_positions - 1

    def reply_room(self, samples: int, prompt_tokens: int) -> int:
        return self.renderer.max_positions - prompt_tokens

    def check_health(self) -> None:
        if self._vllm.has_ended:
            raise EngineLostError("vLLM has ended.")

    def log_likelihood(self, turn: Turn) -> float:
        """It blocks, so it is for another thread than the loop's."""
        choices = asyncio.run_coroutine_threadsafe(self._scored(turn.path, 0), self._loop).result()
        return sum(choice.logprob for choice in choices[turn.start - 1 :])

    async def pieces(self, frontend: Frontend, generation: Generation) -> AsyncGenerator[ChatPiece, None]:
        """Yields the reply as it grows. Closing it closes the connections, at which vLLM stops."""
        request, news, listener = generation.request, asyncio.Event(), Listener(frontend, generation)
        generation.begin(await self._scored(request.prompt, request.logprobs or 0) if generation.scores_prompt else [])
        tasks = [asyncio.create_task(self._sample(generation, reply, news)) for reply in generation.running]
        try:
            while any(not task.done() for task in tasks) and not generation.error:
                if generation.running and isinstance(piece := listener.due(), ChatPiece):
                    yield piece
                await news.wait()
                news.clear()
            if generation.error:
                raise generation.error
            yield await asyncio.wrap_future(self._thread.submit(frontend.next_piece, generation))  # it may rank them
        finally:
            for task in tasks:
                task.cancel()

    async def _sample(self, generation: Generation, reply: Reply, news: asyncio.Event) -> None:
        """Each sample is a request of its own, so that it can end by itself. vLLM's cache shares their prompt."""
        request = generation.request
        try:
            async with aclosing(self._events(_options(request, reply))) as events:
                async for event in events:
                    if details := (event.get("usage") or {}).get("prompt_tokens_details"):
                        generation.cached_tokens = generation.cached_tokens or details.get("cached_tokens")
                    for sampled in event["choices"]:
                        self._extend(reply, sampled, request.reported_logprobs)
                        news.set()
                    if reply.finish_reason and event["choices"] and not event["choices"][0]["finish_reason"]:
                        return  # at a stop string. Otherwise the usage is still to come.
            if not reply.finish_reason:
                raise EngineLostError("vLLM broke off a reply.")
        except Exception as error:
            generation.error = error
        finally:
            news.set()

    def _extend(self, reply: Reply, sampled: Sampled, top: int | None) -> None:
        if (tokens := sampled.get("token_ids")) is None:  # only vLLM itself sends them
            tokens = [*self.renderer.tokens(sampled["text"])]
        for choice in _choices(tokens, sampled.get("logprobs"), top):
            if not reply.finish_reason:
                reply.extend(choice)
        if sampled["finish_reason"] in ("stop", "length"):
            reply.finish_reason = reply.finish_reason or sampled["finish_reason"]

    async def _scored(self, path: Path, top: int) -> list[Choice]:
        """Returns the log-probability of each token after the first."""
        [event] = [e async for e in self._events({"prompt": path, "max_tokens": 1, "echo": True, "logprobs": top})]
        return _choices(path[1:], event["choices"][0].get("logprobs"), top, skipped=1)

    async def _events(self, options: dict[str, object]) -> AsyncGenerator[Event, None]:
        body = {"model": MODEL_NAME, "return_token_ids": True, "return_tokens_as_token_ids": True} | options
        try:
            async with self._vllm.http.post("/v1/completions", json=body) as response:
                if not (response.ok and options.get("stream")):
                    yield _checked(await response.text(), response.status)
                    return
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        yield _checked(line.removeprefix(b"data: ").decode(), response.status)
        except aiohttp.ClientError as error:
            raise EngineLostError(f"vLLM does not answer: {error!r}") from None


def _options(request: ChatRequest, reply: Reply) -> dict[str, object]:
    sampling = request.sampling
    options = asdict(sampling) | {
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "min_tokens": request.min_tokens,
        "temperature": sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0,
        "top_p": max(LEAST_TOP_P, sampling.top_p),
        "top_k": max(0, sampling.top_k),
        "ignore_eos": request.ignore_eos,
        "stop_token_ids": sorted(reply.ends),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if request.seed is not None:
        options["seed"] = int(reply.uniform * 2**31)
    if request.bias:
        options["logit_bias"] = request.bias
    if request.reported_logprobs is not None:
        options["logprobs"] = request.reported_logprobs
    if request.grammar:
        options["structured_outputs"] = {"grammar": request.grammar}
    return options


def _checked(text: str, status: int) -> Event:
    """An error comes as the whole answer, or as an event once a stream has begun."""
    answer = json.loads(text if text.startswith("{") else json.dumps({"error": {"message": text}}))
    if not (error := answer.get("error")):
        return answer
    if error.get("code", status) == 400:
        raise RequestError((error.get("param") or "request",), f"is refused by vLLM: {error['message'][:300]}")
    raise EngineLostError(f"vLLM failed: {error['message'][:300]}")


def _choices(tokens: Sequence[int], logprobs: Logprobs | None, top: int | None, skipped: int = 0) -> list[Choice]:
    if top is None or not tokens:
        return [Choice(token) for token in tokens]
    if not (logprobs and "token_logprobs" in logprobs):
        raise RuntimeError("The relayed server gives no log-probabilities in vLLM's form.")
    choices = []
    for index, token in enumerate(tokens, skipped):
        likeliest = sorted(logprobs["top_logprobs"][index].items(), key=lambda item: -item[1])[:top]
        by_id = tuple((int(name.removeprefix("token_id:")), logprob) for name, logprob in likeliest)
        choices.append(Choice(token, logprobs["token_logprobs"][index], by_id))
    return choices
