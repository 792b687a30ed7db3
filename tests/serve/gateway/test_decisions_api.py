"""`/v1/decisions` through OpenAI's own client, and what a model knows of its own questions."""

import openai
import pytest

from tests.support import tiny
from tests.support.protocol import checked

STATE = tiny.TICKETS[0]["state"]
LATE = {"type": "predicate", "instructions": "Is it late?"}


@pytest.fixture
def create(gateway):
    gateway.add()
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
    return lambda **given: checked(
        client.decisions.create(**{"model": "tickets", "input": STATE, "questions": [LATE]} | given)
    )


def system_one(gateway, state, **questions):
    reply = gateway.http.post("/v1/systemone", json={"model": "tickets", "state": state, "questions": questions})
    return reply.json()["answers"]


def choice(*values):
    return {"type": "choice", "instructions": "Which desk?", "choices": [{"value": value} for value in values]}


def test_both_protocols_give_the_same_probabilities(gateway, create):
    desk = choice("billing", "delivery") | {"name": "desk"}
    desk["choices"][0]["description"] = "Money"
    levels = [{"label": "calm"}, {"label": "angry", "description": "shouts"}]
    asked = [LATE, desk, {"type": "score", "instructions": "How upset?", "levels": levels, "name": "desk"}]
    reply = create(questions=asked, prompt_cache_key="a", prompt_cache_options={"ttl": "30m"}, safety_identifier="b")
    expected = system_one(
        gateway,
        STATE,
        a={"type": "noul", "instructions": "Is it late?"},
        b={"type": "choice", "instructions": "Which desk?", "criteria": {"billing": "Money", "delivery": None}},
        c={"type": "score", "instructions": "How upset?", "criteria": ["calm", "angry: shouts"]},
    )
    late, picked, scored = reply.answers
    assert [answer.name for answer in reply.answers] == [None, "desk", "desk"]
    assert late.probability == expected["a"]["noul"]
    assert {p.value: p.probability for p in picked.probabilities} == expected["b"]["probabilities"]
    assert (picked.choice, picked.confidence) == (expected["b"]["choice"], expected["b"]["confidence"])
    assert [(p.value, p.label) for p in scored.probabilities] == [(0, "calm"), (1, "angry")]
    assert (scored.score, reply.usage.total_tokens) == (expected["c"]["score"], reply.usage.input_tokens)


def test_a_boolean_and_its_text_are_two_values_and_400_questions_keep_their_order(create):
    [answer] = create(questions=[choice(True, "true", False, '"true"')]).answers
    assert [p.value for p in answer.probabilities] == [True, "true", False, '"true"']
    assert answer.choice == max(answer.probabilities, key=lambda p: p.probability).value
    many = create(questions=[{"type": "predicate", "instructions": f"Is it {n}?", "name": str(n)} for n in range(400)])
    [alone] = create(questions=[{"type": "predicate", "instructions": "Is it 317?"}]).answers
    assert [answer.name for answer in many.answers] == list(map(str, range(400)))
    assert many.answers[317].probability == pytest.approx(alone.probability, abs=0.01)


def test_messages_calls_and_json_become_the_state(gateway, create):
    conversation = [
        {"role": "developer", "content": [{"type": "input_text", "text": text} for text in ("Be", "fair.")]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "phase": "commentary"},
        {"type": "function_call", "call_id": "1", "name": "track", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "sql", "input": "SELECT 1"},
        {"type": "function_call_output", "call_id": "1", "output": "late"},
    ]
    state = [
        {"role": "developer", "content": "Be\nfair."},
        {"role": "assistant", "content": "No."},
        {"role": "assistant", "call": "track", "arguments": "{}"},
        {"role": "assistant", "call": "sql", "arguments": "SELECT 1"},
        {"role": "tool", "name": "track", "content": "late"},
    ]
    lone = [{"role": "user", "content": [{"type": "input_json", "data": {"days": 7}}]}]
    for given, meant in ((conversation, state), (lone, {"days": 7})):
        expected = system_one(gateway, meant, q={"type": "noul", "instructions": "Is it late?"})["q"]["noul"]
        assert create(input=given).answers[0].probability == expected


def test_mistakes_get_openais_errors(create):
    picture = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    cases = [
        ({"questions": []}, "questions"),
        ({"questions": [LATE] * 401}, "questions"),
        ({"questions": [LATE, choice("a")]}, "questions.1"),
        ({"questions": [choice("a", "a")]}, "questions.0"),
        ({"questions": [choice(1, 2)]}, "questions.0"),
        ({"questions": [LATE | {"instructions": picture}]}, "questions.0"),
        ({"input": []}, "input"),
        ({"input": [{"type": "reasoning"}]}, "input.0"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": ""}]}, "input.0.call_id"),
        ({"input": [{"role": "user", "content": picture}]}, "input"),
        ({"extra_body": {"temperature": 1}}, "temperature"),
        ({"questions": [LATE, LATE | {"instructions": "long " * 2000}]}, "questions.1"),
    ]
    for mistake, field in cases:
        with pytest.raises(openai.BadRequestError) as caught:
            create(**mistake)
        assert caught.value.param.startswith(field), caught.value
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        create(model="gpt-6-luna")


def test_usage_counts_the_cached_tokens(gateway, create):
    gateway.model.backbone.accelerate(gateway.fleet.service.settings.engine)
    first, again = (create().usage for _ in range(2))
    assert (first.input_tokens_details.cached_tokens, again.input_tokens_details.cache_write_tokens) == (0, 0)
    assert (
        first.input_tokens_details.cache_write_tokens == again.input_tokens_details.cached_tokens == first.input_tokens
    )


def test_a_request_without_questions_gets_the_trained_ones_which_the_list_of_models_shows(gateway, create):
    listed = gateway.http.get("/v1/models").json()
    own = gateway.http.get("/v1/models/tickets").json()["x_questions"]
    assert listed["models"][0]["x_questions"] == listed["data"][0]["x_questions"] == own
    assert {name: q["instructions"] for name, q in own.items()} == {
        name: q["instructions"] for name, q in tiny.TICKETS[0]["questions"].items()
    }
    reply = gateway.http.post("/v1/systemone", json={"model": "tickets", "state": STATE}).json()
    assert reply["answers"] == system_one(gateway, STATE, **tiny.TICKETS[0]["questions"])
    assert [answer.name for answer in create(questions=None).answers] == list(own)
