"""`sft`, `dpo` and `reward`: their layouts, and their losses against plain transformers."""

import json

import peft
import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

from conf.errors import InputError
from modeling.export.reload import check_reload
from modeling.folder.source import open_source
from modeling.kinds.chat import output
from modeling.kinds.chat.render import Renderer
from tests.support import tiny
from train.data.chats import read_conversations, read_pairs
from train.data.files import DataFile
from train.recipes.chat.base import assistant_turns
from train.run.audit import audit

WORKER = {"worker": "w"}
USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Hi"), *(("assistant", x) for x in "AB")]
)


def rows_of(reader, path):
    return [row for _, row in reader(DataFile(path.name, path))]


def log_likelihood(hf_model, messages):
    """Of the last message, computed the plain way."""
    prompt, whole = (
        tiny.tokenizer().apply_chat_template(m, add_generation_prompt=open_reply)["input_ids"]
        for m, open_reply in ((messages[:-1], True), (messages, False))
    )
    labels = torch.tensor([[-100] * len(prompt) + whole[len(prompt) :]])
    return -hf_model(torch.tensor([whole]), labels=labels).loss.item() * (len(whole) - len(prompt))


def trained_and_reloaded(start_loop, out, recipe, auto=peft.AutoPeftModelForCausalLM):
    loop = start_loop(out, "train.lr=5e-3", "data.holdout=0.02", recipe=recipe)
    loop.train(WORKER)
    assert (audit(loop.run).problems, check_reload(out / "model", "fp32") < 1e-4) == ([], True)
    options = {"num_labels": 1} if recipe == "reward" else {}
    return (
        loop.recipe,
        loop.rows["train"].read(range(3)),
        auto.from_pretrained(out / "model", dtype=torch.float32, **options),
    )


def test_the_sft_loss_is_that_of_the_assistants_turns(start_loop, tmp_path):
    recipe, rows, hf_model = trained_and_reloaded(start_loop, tmp_path, "sft")
    messages = [message for row in rows for message in row["messages"]]
    expected = -sum(log_likelihood(hf_model, messages[:end]) for end in (2, 4, 6))
    assert recipe([{"messages": messages, "first": 0}])["loss"].item() == pytest.approx(expected, rel=1e-5)


def test_the_dpo_loss_is_against_the_initial_policy_and_a_prompt_is_computed_once(start_loop, tmp_path, base):
    recipe, rows, hf_model = trained_and_reloaded(start_loop, tmp_path, "dpo")
    initial = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)

    def gain(row, side):
        return log_likelihood(hf_model, row["prompt"] + row[side]) - log_likelihood(initial, row["prompt"] + row[side])

    expected = -logsigmoid(0.1 * torch.tensor([gain(row, "chosen") - gain(row, "rejected") for row in rows])).sum()
    assert recipe(rows)["loss"].item() == pytest.approx(expected.item(), rel=1e-4)
    counts = []
    for recipe.schedule in ("prefix", "plain"):
        before = recipe.tokens
        recipe(rows[:1])
        counts.append(recipe.tokens - before)
    assert counts[1] - counts[0] >= 2 * len(recipe.model.renderer.prompt(rows[0]["prompt"], 999))


def test_a_reward_run_is_a_plain_sequence_classifier_with_the_pairwise_loss(start_loop, tmp_path):
    recipe, rows, hf_model = trained_and_reloaded(
        start_loop, tmp_path, "reward", peft.AutoPeftModelForSequenceClassification
    )

    def score(row, side):
        return hf_model(**tiny.tokenizer().apply_chat_template(row["prompt"] + row[side], return_tensors="pt")).logits

    margins = torch.cat([score(row, "chosen") - score(row, "rejected") for row in rows])
    assert margins.abs().min() > 0
    assert recipe(rows)["loss"].item() == pytest.approx(-logsigmoid(margins).sum().item(), rel=1e-5)


@pytest.mark.parametrize("recipe", ["sft", "dpo", "reward"])
def test_a_run_starts_from_an_earlier_runs_adapter(start_loop, tmp_path, base, recipe):
    first = start_loop(tmp_path / "first", "model.lora_rank=4", "data.holdout=0.02", recipe="sft")
    first.train(WORKER)
    second = start_loop(tmp_path / "second", f"model.base={tmp_path / 'first'}", "data.holdout=0.02", recipe=recipe)
    for old, new in zip(first.groups["lora"].parameters, second.groups["lora"].parameters, strict=True):
        assert torch.equal(old, new)
    second.train(WORKER)
    assert check_reload(tmp_path / "second/model", "fp32") < 1e-4
    assert open_source(tmp_path / "second").weights == base


def test_short_and_long_replies_give_one_gradient_however_they_are_split(start_loop, tmp_path, monkeypatch):
    rows = [{"prompt": f"Case {size}", "completion": "no " * size} for size in (1, 100, 3, 50, 7)]
    data = f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
    gradients = []
    for index, setting in enumerate(["train.seed=0", "train.micro_batch_size=1", "train.schedule=plain"]):
        loop = start_loop(tmp_path / str(index), data, setting, "train.lr=0", recipe="sft")
        loop.step()
        gradients.append(torch.cat([p.grad.flatten() for p in loop.state.parameters.values()]))
        monkeypatch.setattr(output, "CHUNK_LOGITS", 9 * tiny.VOCABULARY)
    assert max(tiny.relative_error(gradient, gradients[0]) for gradient in gradients[1:]) < 1e-5


def test_the_terminator_is_trained_on_with_any_template(base, tmp_path):
    tiny.save(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    for folder in (base, tmp_path):
        renderer = Renderer(open_source(folder))
        turns = assistant_turns(renderer, [USER, GOOD, USER, BAD])
        assert [renderer.tokenizer.decode(turn.reply).strip() for turn in turns] == ["A<|end|>", "B<|end|>"]
        assert turns[1].path[: turns[1].start] == renderer.prompt([USER, GOOD, USER], 99)


def test_the_usual_layouts_give_the_same_rows(tmp_path):
    talks = [
        {"messages": [USER, GOOD, USER]},
        {"prompt": "Hi", "completion": "A"},
        {"Prompt": [USER], "completion": [GOOD]},
    ]
    (table := tmp_path / "a.csv").write_text("\ufeffOur replies\r\n\r\nPrompt ;Response\r\nHi;A\r\n", encoding="utf-8")
    found = rows_of(read_conversations, tiny.write_rows(tmp_path / "a.jsonl", talks)) + rows_of(
        read_conversations, table
    )
    assert [row["messages"] for row in found] == [[USER, GOOD]] * 4
    pairs = [
        {"prompt": "Hi", "chosen": "A", "rejected": "B"},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
    ]
    found = rows_of(read_pairs, tiny.write_rows(tmp_path / "b.jsonl", pairs))
    assert [(row["prompt"], row["chosen"], row["rejected"]) for row in found] == [([USER], [GOOD], [BAD])] * 4


@pytest.mark.parametrize(
    ("reader", "row", "problem"),
    [
        (read_conversations, {"messages": [USER]}, "no reply"),
        (read_conversations, {"messages": [{"role": "robot", "content": ""}]}, "messages.0.role must be"),
        (read_conversations, {"body": "Hi"}, "needs `messages`"),
        (read_pairs, {"chosen": "A", "rejected": "B"}, "needs a `prompt`"),
        (read_pairs, {"prompt": "Hi", "chosen": "A"}, "needs `chosen` and `rejected`"),
    ],
)
def test_a_bad_row_is_named(tmp_path, reader, row, problem):
    (path := tmp_path / "rows.jsonl").write_text("\n" + json.dumps(row))
    with pytest.raises(InputError, match=f"line 2: .*{problem}"):
        rows_of(reader, path)
