"""The quality gate on real models and stored artifacts. Only Ray's hop to the replica is left out."""

import asyncio
import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

from conf.load import load
from modeling.folder import gate_rows
from registry.stores import Stores
from serve.control import quality
from serve.control.conversion import convert
from serve.replica.dedicated import Replica
from tests.support import tiny


@pytest.fixture
def artifacts(monkeypatch):
    stores = Stores.from_environment()

    async def score(submission, rows):
        await (replica := object.__new__(Replica)).__init__(submission, stores.artifacts_url)
        return await replica.score(rows, submission)

    for name in (
        "modeling.backends.machine.claim",
        "modeling.backends.cpu.backend.CpuBackend.share_threads",
        "gc.freeze",
    ):
        monkeypatch.setattr(name, lambda *_: None)
    monkeypatch.setattr(quality, "ROWS_AT_ONCE", 1000)
    monkeypatch.setattr("serve.control.applications.score", lambda *arguments: asyncio.run(score(*arguments)))
    return stores.artifacts()


def stored(model, *overrides):
    stores = Stores.from_environment()
    submission = stores.registry().create(str(model), "m", "bf16", load(None, ["chat.cache_mb=8", *overrides]))
    return replace(submission, **convert(submission, stores.artifacts_url, None, None))


def rows_of(run):
    return gate_rows.parse_rows((run / "model" / gate_rows.ROWS).read_bytes())


def test_a_worse_model_stays_out_on_rows_that_neither_was_trained_on(artifacts, trained, start_loop, tmp_path):
    data = tiny.write_rows(tmp_path / "all.jsonl", tiny.TICKETS)
    start_loop(tmp_path / "poor", f"data.train={data}", "data.holdout=0.3", "train.steps=1", "train.seed=7").train(
        {"worker": "w"}
    )
    good, poor = stored(trained), stored(tmp_path / "poor")
    refusal = quality.gate(artifacts, poor, good)
    assert (refusal["verdict"], refusal["rows"]) == ("fail", len(rows_of(trained)))
    assert len(rows_of(tmp_path / "poor")) > 2 * refusal["rows"]
    accuracy = json.loads((trained / "result.json").read_text())["metrics"]["accuracy"]
    assert refusal["incumbent_score"] == pytest.approx(accuracy, abs=0.03)
    assert quality.gate(artifacts, good, poor)["verdict"] == "pass"

    named = stored(tmp_path / "poor", f"quality.data={data}", "quality.min=0.9", "quality.max_drop=null")
    assert "is below quality.min=0.9" in quality.gate(artifacts, named, None)["reason"]


def test_the_record_says_where_no_fair_comparison_exists(artifacts, trained, base):
    new, old, foreign = stored(trained), stored(trained), stored(base, "kind=decision")
    for name in (gate_rows.ROWS, gate_rows.TRAINED_ON):  # as a run of format 1 leaves it
        (artifacts._local(old.id) / name).unlink()
    found = [quality.gate(artifacts, *pair) for pair in ((new, old), (foreign, foreign))]
    assert [figures["verdict"] for figures in found] == ["not compared"] * 2
    assert ("did not record which rows" in found[0]["reason"], "no labelled rows" in found[1]["reason"]) == (True, True)


def test_a_chat_model_is_scored_by_its_held_out_loss_as_transformers_computes_it(artifacts, chatty, base):
    tuned, untuned = stored(chatty), stored(base, "kind=chat")
    refusal = quality.gate(artifacts, untuned, tuned)
    assert (refusal["verdict"], refusal["measure"]) == ("fail", "likelihood")

    folder, expected = artifacts._local(tuned.id), []
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for row in rows_of(chatty):
        history, [reply] = row["input"]["messages"], row["label"]
        start = len(tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"])
        tokens = torch.tensor(tokenizer.apply_chat_template([*history, reply])["input_ids"])
        loss = torch.nn.functional.cross_entropy(
            model(tokens[None]).logits[0, start - 1 : -1], tokens[start:], reduction="sum"
        )
        expected.append(math.exp(-loss.item() / (len(reply["content"].encode()) + 1)))
    assert refusal["incumbent_score"] == pytest.approx(sum(expected) / len(expected), abs=0.005)


@pytest.mark.parametrize(
    ("recipe", "settings", "measure"),
    [("dpo", (), "preference accuracy"), ("rl", ("rl.max_tokens=4", "rl.group=2"), "numeric reward")],
)
def test_each_chat_recipe_brings_its_measure(artifacts, start_loop, tmp_path, recipe, settings, measure):
    (loop := start_loop(tmp_path / "run", "train.steps=1", *settings, recipe=recipe)).train({"worker": "w"})
    found = quality.gate(artifacts, stored(tmp_path / "run", "quality.min=0"), None)
    assert (found["verdict"], found["measure"], found["rows"]) == ("pass", measure, len(loop.rows["validation"]))
    named = stored(tmp_path / "run", "quality.min=0", "rl.max_tokens=4", f"quality.data={loop.plan.settings.data.test}")
    assert {row["measure"] for row in gate_rows.parse_rows(artifacts.read(named.id, gate_rows.ROWS))} == {measure}
