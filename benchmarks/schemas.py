"""`python -m benchmarks.schemas [URL MODEL]`: whether constrained replies fit their schemas, and what that costs.

It asks through OpenAI's own client, and `jsonschema` judges. Without arguments, it serves the default model in FP4.
"""

import contextlib
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import jsonschema
import openai
from pydantic import BaseModel, Field, create_model

from benchmarks import servers
from benchmarks.timing import medians
from conf.schema import ModelSettings

REQUESTS, MAX_TOKENS, TIMED_TOKENS = 200, 160, 96
SUBJECTS = "a parcel", "a book", "a journey", "a meal", "an invoice", "a pet", "a meeting", "a café in Zürich"
NAMES = "name", "kind", "count", "price", "code", "tags", "note", "owner", "ready", "parts"
LEAVES: list[object] = [
    bool,
    str,
    float,
    int | None,
    Literal["small", "large", "größer", 'a "quoted" one'],
    Annotated[int, Field(ge=-5, le=120)],
    Annotated[float, Field(gt=0, lt=1)],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")],
    Annotated[str, Field(min_length=2, max_length=24)],
    Annotated[list[Literal["a", "b", "c"]], Field(min_length=1, max_length=3)],
]


def random_model(chance: random.Random, depth: int = 0) -> type[BaseModel]:
    def field() -> object:
        if depth > 1 or chance.random() < 0.8:
            return chance.choice(LEAVES)
        inner: Any = random_model(chance, depth + 1)
        return chance.choice([inner, inner | None, Annotated[list[inner], Field(max_length=2)]])

    fields: Any = {name: (field(), ...) for name in chance.sample(NAMES, chance.randint(1, 4 - depth))}
    return create_model(f"Thing{chance.randrange(10**6)}", **fields)


def outcome(client: openai.OpenAI, name: str, seed: int) -> str:
    """Even seeds ask for a format, and odd ones for a call. The client itself parses both into the model."""
    chance = random.Random(seed)
    models, question = [random_model(chance) for _ in range(2)], f"Describe {chance.choice(SUBJECTS)}."
    options: dict[str, Any] = {"response_format": models[0]}
    if seed % 2:
        named = {"type": "function", "function": {"name": models[0].__name__}}
        options = {
            "tools": [*map(openai.pydantic_function_tool, models)],
            "tool_choice": chance.choice(["required", named]),
        }
    try:
        [choice] = client.chat.completions.parse(
            model=name, messages=[{"role": "user", "content": question}], seed=seed, max_tokens=MAX_TOKENS, **options
        ).choices
        schemas = {model.__name__: model.model_json_schema() for model in models}
        if seed % 2:
            texts = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        else:
            texts = [(models[0].__name__, choice.message.content or "")]
        for model, text in texts:
            jsonschema.validate(json.loads(text), schemas[model])
        return f"{choice.finish_reason}, {'valid' if texts else 'INVALID: no call'}"
    except openai.LengthFinishReasonError:
        return "length"
    except (ValueError, jsonschema.ValidationError, openai.APIError) as error:
        return f"INVALID: seed {seed}, {error}"


def cost(client: openai.OpenAI, name: str, schema: dict[str, object]) -> str:
    def ask(**options: Any) -> None:
        question: Any = [{"role": "user", "content": "Tell me about some animals."}]
        reply = client.chat.completions.create(model=name, messages=question, max_tokens=TIMED_TOKENS, **options)
        assert reply.choices[0].finish_reason == "length"

    form = {"type": "json_schema", "json_schema": {"name": "timed", "schema": schema}}
    times = medians(
        {"with": lambda: ask(response_format=form), "without": lambda: ask(extra_body={"ignore_eos": True})}, 5
    )
    each = {case: 1000 * taken / TIMED_TOKENS for case, taken in times.items()}
    return f"{each['with']:.1f} ms a token against {each['without']:.1f}: {each['with'] / each['without']:.2f}x"


def main(url: str = "", name: str = "bench", requests: int | str = REQUESTS) -> None:
    # Drafts would hide the cost, since a schema's own text is guessed.
    options = "kind=chat", "precision=fp4", "quant.method=nearest", "chat.draft_tokens=0"
    with contextlib.nullcontext(url) if url else servers.seatrial(ModelSettings.base, *options) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        with ThreadPoolExecutor(16) as clients:
            print(Counter(clients.map(lambda seed: outcome(client, name, seed), range(int(requests)))), flush=True)
        animal = {"name": {"type": "string", "maxLength": 30}, "legs": {"type": "integer"}, "wild": {"type": "boolean"}}
        item = {"type": "object", "properties": animal, "required": [*animal], "additionalProperties": False}
        print("a list of objects:", cost(client, name, {"type": "array", "items": item, "minItems": 50}))
        print(
            "a list of free texts:", cost(client, name, {"type": "array", "items": {"type": "string"}, "minItems": 99})
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
