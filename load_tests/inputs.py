"""The requests of a stress check: read from a user's file, and brought to the size of the user's traffic."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from conf.body import Body
from conf.errors import InputError
from conf.schema import StressSettings
from load_tests.traffic.base import traffic_of

MAX_FILE_BYTES = 16 << 20


def read_inputs(name: str, kind: str | None) -> list[Body]:
    """Returns the requests in the file `stress.inputs`. With a `kind`, each must look like one of that kind."""
    try:
        with Path(name).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"stress.inputs={name} is larger than {MAX_FILE_BYTES >> 20} MiB: use a sample of it.")
        lines = content.decode("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"stress.inputs={name} cannot be read: {error}.") from None
    bodies = [_request(line, f"{name}, line {number}", kind) for number, line in enumerate(lines, 1) if line.strip()]
    if not bodies:
        raise InputError(f"stress.inputs={name} holds no request.")
    return bodies


def _request(line: str, place: str, kind: str | None) -> Body:
    try:
        body = {**json.loads(line)}
        if kind:
            traffic_of(kind).vary(body, 0)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise InputError(f"{place} is not a request in JSON for this kind of model: {error!r}.") from None
    return body


def check_sizes(kind: str, settings: StressSettings) -> None:
    traffic = traffic_of(kind)
    if settings.prompt_tokens and not traffic.with_text:
        raise InputError(f"stress.prompt_tokens does not apply to the kind {kind}: use stress.inputs.")
    if settings.reply_tokens and not traffic.with_reply_tokens:
        raise InputError(f"stress.reply_tokens does not apply to the kind {kind}, which generates no text.")


def resized(bodies: Sequence[Body], kind: str, settings: StressSettings, tokenizer: Callable[[], bytes]) -> list[Body]:
    """Applies `stress.prompt_tokens` and `stress.reply_tokens`. `tokenizer` gives the model's tokenizer.json."""
    check_sizes(kind, settings)
    traffic, bodies = traffic_of(kind), list(bodies[: max(settings.requests, settings.max_requests)])
    if (tokens := settings.prompt_tokens) and traffic.with_text:
        resize = partial(_of_length, Tokenizer.from_buffer(tokenizer()), tokens)
        bodies = [traffic.with_text(body, resize) for body in bodies[: settings.requests]]
    if settings.reply_tokens and traffic.with_reply_tokens:
        bodies = [traffic.with_reply_tokens(body, settings.reply_tokens) for body in bodies]
    return bodies


def _of_length(tokenizer: Tokenizer, tokens: int, text: str) -> str:
    """Repeats or cuts the text until it is `tokens` long."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = text.strip() or "text"
    while len(ends := tokenizer.encode(text, add_special_tokens=False).offsets) < tokens:
        text = f"{text} {text}"
    return text[: ends[tokens - 1][1]]
