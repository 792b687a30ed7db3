"""Tools, schemas and thoughts, through the unmodified `openai` client. `jsonschema` judges what must fit a schema."""

import contextlib
import json
import threading
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from modeling.backends.sampling import Choice
from modeling.kinds.chat.structure import constraint
from tests.support import templates
from tests.support.gateway import ChatGateway
from tests.support.protocol import checked

USER = [{"role": "user", "content": "What is the weather?"}]
CITY = {"city": {"type": "string", "maxLength": 12}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
SCHEMAS = {
    "weather": {"type": "object", "properties": CITY, "required": ["city", "days"], "additionalProperties": False},
    "time": None,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
AWKWARD = {"city": 'Zürich }"</tool_call>', "days": 2}


@pytest.fixture
def serving(tmp_path, monkeypatch):
    monkeypatch.setattr("serve.replica.streaming.PIECE_S", 0)
    with contextlib.ExitStack() as stack:
        yield lambda *form: stack.enter_context(ChatGateway(templates.save(tmp_path / "m", *form)).serving())


def say(chat, text):
    """Makes the model say this and end its turn, as far as any grammar lets it."""
    tokens = [*chat.model.renderer.tokens(text), 1]

    def choose(draw):
        token = tokens[draw.counts.total()]
        assert draw.allowed is None or draw.allowed[token], f"The grammar bars token {draw.counts.total()}."
        return Choice(token)

    chat.model.engine._sample = lambda logits, draws: [*map(choose, draws)]


def written(chat, content, *calls):
    """What the model is trained to say for such a message."""
    tool_calls = [{"id": "a12345678", "function": {"name": name, "arguments": given}} for name, given in calls]
    turn = chat.model.renderer.using({"tools": TOOLS}).turn(
        [*USER, {"role": "assistant", "content": content, "tool_calls": tool_calls}]
    )
    return chat.model.renderer.tokenizer.decode(turn.reply[:-2])


def both_ways(chat, **options):
    """Returns the content, thoughts, calls and end of a reply, which must be the same whole and streamed."""
    options = {"messages": USER, "max_tokens": 300} | options
    whole, state = chat.ask(**options), ChatCompletionStreamState()
    for chunk in chat.ask(stream=True, **options):
        state.handle_chunk(checked(chunk))
    found = [
        (
            choice.message.content or None,
            getattr(choice.message, "reasoning_content", None),
            [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []],
            choice.finish_reason,
        )
        for choice in (checked(whole).choices[0], state.current_completion_snapshot.choices[0])
    ]
    assert found[0] == found[1]
    return found[0]


FORMS = [(name, False) for name in ("none", "thinking", "list", "bare")]
FORMS += [(name, True) for name in ("tags", "named", "markup", "qwen")]


@pytest.mark.parametrize(("name", "marks_are_tokens"), FORMS)
def test_calls_come_back_as_the_template_wrote_them_and_a_forced_one_fits(serving, name, marks_are_tokens):
    chat = serving(name, marks_are_tokens)
    for seed in range(6):  # random weights know no syntax
        choice = "required" if seed % 2 else {"type": "function", "function": {"name": "weather"}}
        options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
        _, _, [(tool, given)], end = both_ways(chat, tools=TOOLS, temperature=1, seed=seed, **options)
        jsonschema.validate(given, SCHEMAS[tool] or {"const": {}})
        assert (end, seed % 2 or tool == "weather") == ("tool_calls", True)

    calls = [("weather", AWKWARD), ("time", {})][: 1 if name == "bare" else 2]
    say(chat, written(chat, "Let me look.", *calls))
    assert both_ways(chat, tools=TOOLS) == ("Let me look.", None, calls, "tool_calls")
    assert both_ways(chat, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
    assert both_ways(chat, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")
    inside = len(chat.model.renderer.tokens(written(chat, "Let me look.", *calls).partition("rich")[0]))
    content, _, cut_off, end = both_ways(chat, tools=TOOLS, max_tokens=inside)
    assert (content.startswith("Let me look."), cut_off, end) == (True, [], "length")

    message = chat.ask(messages=USER, tools=TOOLS, max_tokens=300).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain <|end|>"} for call in message.tool_calls]
    say(chat, "It rains.")
    assert both_ways(chat, messages=[*USER, message, *results], tools=TOOLS) == ("It rains.", None, [], "stop")
    prompt = chat.model.encode({"messages": [*USER, message.to_dict(), *results], "tools": TOOLS}).prompt
    text = chat.model.renderer.tokenizer.decode(prompt)
    assert (text.count("Rain"), "Zürich" in text, "maxLength" in text) == (len(calls), True, True)
    assert prompt.count(1) == text.count("<|end|>") - len(calls)


@pytest.mark.parametrize("form", [("none",), ("thinking", True), ("list", True), ("bare",)])
def test_a_strict_tool_is_free_to_stay_uncalled_and_cannot_be_called_wrongly(serving, form):
    chat, strict = serving(*form), [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    say(chat, "No need.")
    assert both_ways(chat, tools=strict) == ("No need.", None, [], "stop")
    say(chat, written(chat, "Wait.", call := ("weather", {"city": "Oslo", "days": 3})))
    assert both_ways(chat, tools=strict) == ("Wait.", None, [call], "tool_calls")
    say(chat, written(chat, "", ("weather", {"city": "Oslo", "days": 30})))
    with pytest.raises(openai.InternalServerError):
        both_ways(chat, tools=strict)


@pytest.mark.parametrize("form", [("tags",), ("markup",), ("qwen", True)])
@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>',
        '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call> Done.',
        "<tool_call><function=other></function></tool_call> Done.",
    ],
)
def test_a_call_that_is_malformed_or_for_no_tool_is_content(serving, form, text):
    say(chat := serving(*form), f"Well.\n{text}")
    assert both_ways(chat, tools=TOOLS) == (f"Well.\n{text}", None, [], "stop")


def test_a_model_that_does_not_think_keeps_all_its_text(serving):
    say(chat := serving("markup"), " A <think> and a </think>. ")
    assert both_ways(chat)[:2] == (" A <think> and a </think>. ", None)
    assert both_ways(chat, tools=TOOLS)[:2] == ("A <think> and a </think>.", None)


@pytest.mark.parametrize("form", [("thinking", False), ("thinking", True), ("qwen", True)])
def test_thoughts_are_kept_apart_whoever_opens_them(serving, form):
    chat, as_json = serving(*form), {"type": "json_object"}
    assert bool(chat.model.frontend._shaper.syntax.own) == ("qwen" in form[0])
    for effort, opening in ((None, "<think>\n"), ("high", "")):
        say(chat, opening + 'Hm,\nwell.\n</think>\n\n{"a": 1}')
        for wanted in (None, as_json):
            assert both_ways(chat, reasoning_effort=effort, response_format=wanted)[:2] == ('{"a": 1}', "Hm,\nwell.")
    usage = chat.ask(reasoning_effort="high").usage
    assert usage.completion_tokens_details.reasoning_tokens == len(chat.model.renderer.tokens("Hm,\nwell.\n</think>"))
    assert both_ways(chat, reasoning_effort="high", max_tokens=2) == (None, "Hm", [], "length")
    say(chat, "Say <think> and </think>.")
    for off in ({"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}):
        assert both_ways(chat, **off)[:2] == ("Say <think> and </think>.", None)


class Item(pydantic.BaseModel):
    kind: Literal["box", "bag"]
    count: int = pydantic.Field(ge=0, le=99)


class Order(pydantic.BaseModel):
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")
    items: list[Item] = pydantic.Field(min_length=1, max_length=3)
    gift: bool | None


def test_the_clients_own_parser_takes_every_sample(serving):
    chat = serving("none")
    options = {"model": "bot", "messages": USER, "n": 8, "seed": 0, "stop": ["{", "a"], "logit_bias": {"1": 100}}
    orders = [c.message.parsed for c in chat.client.chat.completions.parse(response_format=Order, **options).choices]
    assert len({order.code for order in orders}) == 8


def schema(given):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": given}}}


CHAIN = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(3500)} | {"3500": {"not": {}}}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (schema({"not": {"type": "string"}, "x-guidance": {"lenient": True}}), 'Unimplemented keys: ["not"]'),
        (schema({"$ref": "file:///a.json"}), "not supported"),
        (schema({"$ref": "#"}), "no JSON fits it"),
        (schema({"$defs": CHAIN, "$ref": "#/$defs/0"}), "could nest more than"),
        (schema({"type": "integer", "minimum": 5, "maximum": 1}), "Unsatisfiable"),
        (schema({"enum": [f"value {n}" for n in range(20_000)]}), "too large"),
        (schema({"properties": {f"{n}": {} for n in range(9000)}}), "3,000 properties"),
        ({"response_format": {"type": "xml"}}, "must be text, json_object or json_schema"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "only functions"),
        ({"tool_choice": "required"}, "with `tools`"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "b"}}}, "one of their functions"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "not a variable"),
        (
            {"messages": [*USER, {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}]},
            "messages.1.tool_calls.0.function.arguments must be a JSON object",
        ),
    ],
)
def test_what_cannot_be_done_gets_a_400_with_its_cause(serving, options, problem):
    with pytest.raises(openai.BadRequestError) as error:
        serving("none").ask(stream=True, **options)
    assert problem in error.value.body["message"]


def test_others_are_answered_while_a_schema_compiles_and_a_costly_one_is_stopped(serving, monkeypatch):
    chat, begun, may_end, matcher = serving("none"), threading.Event(), threading.Event(), constraint.LLMatcher
    monkeypatch.setattr(constraint, "LLMatcher", lambda *a, **k: begun.set() or (may_end.wait(30) and matcher(*a, **k)))
    long = schema({"type": "string", "minLength": 900})
    (slow := threading.Thread(target=chat.ask, kwargs=long | {"max_tokens": 2})).start()
    assert begun.wait(30)
    assert chat.ask(max_tokens=2, timeout=10).choices
    may_end.set()
    slow.join()
    with chat.ask(stream=True, **long) as stream, pytest.raises(openai.APIError, match="takes too long to follow"):
        monkeypatch.setattr(constraint, "MAX_STEP_S", -1)
        list(stream)
