"""Joins the replies to several prompts into the pieces of one request."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from modeling.kinds.chat.pieces import ChatPiece, Delta, Usage
from modeling.kinds.request import TokenCounts

Pieces = AsyncGenerator[ChatPiece, None]


async def joined(each: Sequence[Pieces], n: int, stream: bool) -> Pieces:
    """Yields what all prompts yield. The `n` choices of each are numbered on from those of the one before it."""
    arrivals: asyncio.Queue[tuple[int, ChatPiece | Exception]] = asyncio.Queue()

    async def follow(number: int) -> None:
        try:
            async with aclosing(each[number]) as pieces:
                async for piece in pieces:
                    arrivals.put_nowait((number, piece))
        except Exception as error:
            arrivals.put_nowait((number, error))

    tasks = [asyncio.create_task(follow(number)) for number in range(len(each))]
    latest, choices = dict[int, ChatPiece](), list[Delta]()
    try:
        while True:
            number, piece = await arrivals.get()
            if isinstance(piece, Exception):
                raise piece
            latest[number] = piece
            choices += (replace(delta, index=number * n + delta.index) for delta in piece.choices)
            usage = sum((piece.usage for piece in latest.values()), Usage(0, 0))
            if len(latest) == len(each) and all(piece.is_last for piece in latest.values()):
                break
            if stream:
                yield ChatPiece(choices, usage)
                choices = []
    finally:
        for task in tasks:
            task.cancel()
    counts = TokenCounts(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
    yield ChatPiece(sorted(choices, key=lambda delta: delta.index), usage, is_whole=True, counts=counts)
