"""Other trainers' layouts. What is trained on must be what transformers renders for the plain conversation."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from apps import cli
from conf.errors import InputError
from tests.support import tiny

TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}{% if brief %}Briefly.{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def said(role, content, **others):
    return {"role": role, "content": content} | others


S, U, A, B = said("system", "Be brief."), said("user", "Hi"), said("assistant", "Yo"), said("assistant", "No")
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
CALLING = [U, said("assistant", "", tool_calls=[{"function": CALL}]), said("tool", "Rain"), A]
RESULT = [said("tool", "Rain"), A]


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.fixture
def shown(base, tmp_path):
    def show(rows, *arguments, template=TEMPLATE):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return cli.data(str(path), [*arguments, f"model.base={base}", f"chat.template={template}"]).data

    return show


def texts(report):
    return ["".join(span["text"] for span in text) for text in report["examples"][0]]


def with_loss(report):
    return [span["text"].removesuffix("<|end|>\n") for text in report["examples"][0] for span in text if span["loss"]]


def rendered(messages, **options):
    return tiny.tokenizer().apply_chat_template(messages, chat_template=TEMPLATE, tokenize=False, **options)


@pytest.mark.parametrize(
    ("row", "messages", "options"),
    [
        ({"instruction": "Say", "input": "it", "output": "Yo"}, [said("user", "Say\n\nit"), A], {}),
        ({"instruction": "Say", "context": "it", "response": "Yo"}, [said("user", "Say\n\nit"), A], {}),
        ({"instruction": "Hi", "output": "Yo", "history": [["Hi", "No"]], "system": "Be brief."}, [S, U, B, U, A], {}),
        ({"system_prompt": "Be brief.", "question": "Hi", "response": "Yo"}, [S, U, A], {}),
        ({"system": "Be brief.", "messages": [U, A]}, [S, U, A], {}),
        ({"messages": [U, B, U], "completion": "Yo"}, [U, B, U, A], {}),
        ({"conversations": shared(("system", "Be brief."), ("human", "Hi"), ("gpt", "Yo"))}, [S, U, A], {}),
        ({"tools": TOOLS, "messages": [U, A]}, [U, A], {"tools": TOOLS}),
        ({"messages": [U, A], "chat_template_kwargs": {"brief": True}}, [U, A], {"brief": True}),
        ({"messages": [U, A | {"reasoning_content": "Hm"}]}, [U, A | {"reasoning_content": "Hm"}], {}),
        (
            {"tools": TOOLS, "messages": [U, said("assistant", None, tool_calls=[{"function": AS_TEXT}]), *RESULT]},
            CALLING,
            {"tools": TOOLS},
        ),
        (
            {"functions": [FUNCTION], "messages": [U, {"role": "assistant", "function_call": AS_TEXT}, *RESULT]},
            CALLING,
            {"tools": TOOLS},
        ),
        (
            {
                "tools": json.dumps([FUNCTION]),
                "conversations": shared(
                    ("human", "Hi"), ("function_call", json.dumps(CALL)), ("observation", "Rain"), ("gpt", "Yo")
                ),
            },
            CALLING,
            {"tools": TOOLS},
        ),
    ],
)
def test_a_conversation_is_rendered_as_transformers_renders_it(shown, row, messages, options):
    report = shown([row])
    assert (report["recipe"], texts(report), report["unused_fields"]) == ("sft", [rendered(messages, **options)], {})
    assert report["tokens"] == len(tiny.tokenizer()(rendered(messages, **options), add_special_tokens=False).input_ids)


@pytest.mark.parametrize(
    ("row", "prompt", "options"),
    [
        ({"system": "Be brief.", "chosen": [U, A], "rejected": [U, B]}, [S, U], {}),
        ({"system": "Be brief.", "question": "Hi", "chosen": "Yo", "rejected": "No"}, [S, U], {}),
        ({"chosen": "Hi Yo", "rejected": "Hi No"}, [U], {}),
        ({"chosen": "\n\nHuman: Hi\n\nAssistant: Yo", "rejected": "\n\nHuman: Hi\n\nAssistant: No"}, [U], {}),
        ({"conversations": shared(("human", "Hi")), "chosen": {"from": "gpt", "value": "Yo"}, "rejected": B}, [U], {}),
        (
            {"input": {"messages": [U], "tools": TOOLS}, "preferred_output": [A], "non_preferred_output": [B]},
            [U],
            {"tools": TOOLS},
        ),
    ],
)
def test_a_pair_is_rendered_as_transformers_renders_it(shown, row, prompt, options):
    report, expected = shown([row]), [rendered([*prompt, reply], **options) for reply in (A, B)]
    assert (report["recipe"], texts(report), with_loss(report)) == ("dpo", expected, ["Yo", "No"])
    assert texts(shown([row], "reward")) == [expected[0] + "chosen", expected[1] + "rejected"]


def test_a_task_keeps_its_system_prompt_and_its_tools(shown):
    report = shown([{"system": "Be brief.", "messages": [U], "tools": TOOLS, "answer": 4, "level": 1}], "rl")
    assert report["examples"][0][0][0]["text"] == rendered([S, U], tools=TOOLS, add_generation_prompt=True)
    assert report["unused_fields"] == {"level": 1}


def test_the_loss_is_on_the_replies_that_have_a_weight_and_on_all_of_a_plain_text(shown):
    assert with_loss(shown([{"messages": [U, B | {"weight": 0}, U, A | {"weight": 1}]}])) == ["Yo"]
    assert with_loss(shown([{"instruction": "And doubled?", "output": "8", "history": [["2+2?", "4"]]}])) == ["4", "8"]
    assert with_loss(shown([{"prompt": [U, B, U], "completion": [A]}])) == ["Yo"]
    report = shown([{"text": "My parcel is late."}])
    assert with_loss(report) == ["My parcel is late.<|end|>"]
    assert report["loss_terms"] == len(tiny.tokenizer()("My parcel is late.").input_ids)


def test_a_field_that_nothing_reads_is_reported_once_with_its_count(shown, caplog):
    rows = [{"id": n, "note": "", "tools": TOOLS, "messages": [U | {"name": "a"}, A, U]} for n in range(3)]
    assert shown([*rows, {"prompt": "Hi", "completion": "Yo", "id": 4}], template=tiny.TEMPLATE)["unused_fields"] == {
        "id": 4,
        "messages.name": 3,
        "messages after the last reply": 3,
    }
    assert caplog.text.count("these fields are not used: id (4 rows)") == 1


def test_a_table_shows_its_labels_and_its_unused_columns(shown, tmp_path):
    (path := tmp_path / "a.csv").write_text(",text,label,agent\n0,a,x,p\n1,b,y,\n2,c,x,q\n")
    report = shown(path)
    assert (report["recipe"], report["rows"], report["labels"]) == ("decision", 3, {"label: x": 2, "label: y": 1})
    assert report["unused_fields"] == {"a column with no name": 3, "agent": 2}


def test_the_nulls_that_parquet_adds_do_not_reach_the_template(shown, tmp_path):
    other = [{"type": "function", "function": {"name": "time", "description": "Now"}}]
    rows = [{"messages": CALLING, "tools": TOOLS}, {"messages": [U, A], "tools": other}]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    [text] = texts(shown(path))
    assert "null" not in text
    assert json.loads(text.split("\n")[1].removesuffix("<|end|>")) == TOOLS


def test_a_control_token_stays_text_in_a_tool_and_in_reasoning(shown):
    tools = [{"name": "f", "description": "<|end|>"}]
    plain, spelled = (
        shown([{"tools": [tools[0] | {"description": x}], "messages": [U, A | {"reasoning_content": x}]}])["tokens"]
        for x in ("a", "<|end|>")
    )
    assert spelled >= plain + 6


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": [U, said("assistant", " ")]}, "assistant's has no text"),
        ({"messages": [said("user", ""), A]}, "user's has no text"),
        ({"instruction": "", "output": "Yo"}, "no reply"),
        ({"messages": [U, {"role": "assistant"}]}, "messages.1.content must be text"),
        ({"messages": [said("user", [{"type": "image_url"}]), A]}, "must be text"),
        ({"messages": [U, A | {"weight": 0.5}]}, "weight must be 0 or 1"),
        (
            {"messages": [U, said("assistant", "", tool_calls=[{"name": "f", "arguments": [1]}])]},
            "must be a JSON object",
        ),
        ({"prompt": "Hi", "completion": "No", "label": False}, "a reply to avoid"),
        ({"system": "Other", "messages": [S, U, A]}, "keep one"),
        ({"messages": [U, A], "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "not a variable"),
    ],
)
def test_a_row_that_cannot_be_learned_whole_is_refused(shown, row, problem):
    with pytest.raises(InputError, match=f"line 1: .*{problem}"):
        shown([row], "sft", template=tiny.TEMPLATE)


def test_a_template_without_tools_gets_them_as_text_and_only_the_assistants_part_is_learned(shown):
    report = shown([{"tools": TOOLS, "messages": CALLING}], template=tiny.TEMPLATE)
    assert with_loss(report) == [f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>", "Yo"]
    assert (json.dumps(FUNCTION) in texts(report)[0], report["unused_fields"]) == (True, {})


@pytest.mark.parametrize("template", [TEMPLATE, tiny.TEMPLATE])
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_a_run_on_tool_calls_leaves_samples_that_are_served_as_they_were_learned(
    start_loop, tmp_path, recipe, template
):
    rows = [{"tools": TOOLS, "messages": [said("user", f"Hi {n}"), *CALLING[1:]]} for n in range(8)]
    if recipe == "dpo":
        rows = [{"tools": TOOLS, "prompt": r["messages"][:1], "chosen": CALLING[1:2], "rejected": [B]} for r in rows]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    loop = start_loop(tmp_path / "run", f"data.train={data}", f"chat.template={template}", recipe=recipe)
    loop.train({"worker": "w"})
    sample, model = (
        json.loads((tmp_path / "run/model/calibration.jsonl").read_text().splitlines()[0]),
        loop.recipe.model,
    )
    learned = model.renderer.using({"tools": TOOLS}).prompt(sample["messages"], 1000)
    assert (model.encode(sample).prompt, len(sample["messages"])) == (learned, 3 if recipe == "sft" else 1)
