"""What the `decision` recipe learns of its rows, and fits on the held-out ones."""

import csv
import json
import random
import zlib

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score

from conf.errors import InputError
from conf.load import load as load_settings
from modeling.backends.cpu.backend import CpuBackend
from modeling.folder.source import open_source
from modeling.kinds.decision.kind import DecisionKind
from modeling.kinds.decision.trained import Trained
from modeling.kinds.request import RequestError
from tests.support import tiny
from tests.support.decisions import ask, load, numbers
from train.recipes.decision import quality, thresholds
from train.recipes.decision.quality import Prediction

DESKS = list(tiny.TICKETS[0]["questions"]["desk"]["criteria"])


def predictions(chances, truths, question="q"):
    return [
        Prediction(question, ("true", "false"), np.array([yes, 1 - yes]), np.array([p, 1 - p]))
        for p, yes in zip(chances, np.array(truths, float), strict=True)
    ]


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module", params=["joint", "readout"])
def table_model(request, start_loop, tmp_path_factory):
    out = tmp_path_factory.mktemp("table")
    table = write_table(
        out / "t.csv", [("text", "desk"), *((t["state"], t["labels"]["desk"]) for t in tiny.TICKETS[:40])]
    )
    start_loop(out / "run", f"data.train={table}", f"model.head={request.param}").train({"worker": "w"})
    return load(out / "run")


def test_a_tables_options_get_the_same_answer_in_any_words_and_order(table_model):
    def answer(instructions, criteria):
        question = {"type": "choice", "instructions": instructions, "criteria": criteria}
        return ask(table_model, {"state": "I want my money back.", "questions": {"q": question}})[0]["q"]

    own = ask(table_model, {"state": "I want my money back."})[0]["desk"]
    turned = answer("desk", dict.fromkeys(reversed(own["probabilities"])))
    assert (turned["probabilities"], "x_warning" in turned) == (pytest.approx(own["probabilities"]), False)
    reworded = answer("Who should take this?", {name.upper(): "A team" for name in DESKS})
    assert reworded["probabilities"] == pytest.approx({name.upper(): p for name, p in own["probabilities"].items()})
    assert 'trained question "desk"' in reworded["x_warning"]
    assert "x_warning" not in answer("Which language?", dict.fromkeys(["English", "French", DESKS[0]]))


def test_a_model_of_several_questions_warns_of_other_words(trained):
    questions = {name: body | {"instructions": "Well?"} for name, body in tiny.REQUESTS[0]["questions"].items()}
    usual, other = ask(load(trained), tiny.REQUESTS[0], tiny.REQUESTS[0] | {"questions": questions})
    assert [("x_warning" in usual[name], "x_warning" in other[name]) for name in questions] == [(False, True)] * len(
        usual
    )


def test_each_trained_yes_or_no_question_has_a_vector_of_its_own_and_no_other_has_any(start_loop, tmp_path):
    texts = [f"Is it {number**3}?" for number in range(60)]
    assert (
        len({zlib.crc32(f"\n{text}:".casefold().encode()) % 512 for text in texts}) < 60
    )  # some shared one in format 1
    questions = {text: {"type": "noul", "instructions": text} for text in texts}
    rows = [
        {"state": t["state"], "questions": questions, "labels": dict.fromkeys(texts, n % 2 == 0)}
        for n, t in enumerate(tiny.TICKETS[:6])
    ]
    start_loop(tmp_path / "run", f"data.train={tiny.write_rows(tmp_path / 'a.jsonl', rows)}", "train.steps=1").train(
        {"worker": "w"}
    )
    model = load(tmp_path / "run")
    body = {"state": "Hello", "questions": questions | {"new": {"type": "noul", "instructions": "Is it new?"}}}
    [before] = ask(model, body)
    for probe, text in list(zip(model.head.probes.data, texts, strict=True))[::7]:
        probe += torch.linspace(-0.01, 0.01, len(probe))
        [after] = ask(model, body)
        assert [name for name in before if before[name]["noul"] != after[name]["noul"]] == [text]
        before = after


def test_options_that_differ_in_every_row_come_first_and_shuffled_and_transformers_reads_that_prompt(
    start_loop, tmp_path
):
    chance, rows = random.Random(0), []
    for _ in range(30):
        options = dict.fromkeys(f"word {number}" for number in chance.sample(range(999), 3))
        question = {"type": "choice", "instructions": "Which?", "criteria": options, "label": next(iter(options))}
        rows.append({"state": f"Find {question['label']}", "questions": {"q": question}})
    settings = f"data.train={tiny.write_rows(tmp_path / 'a.jsonl', rows)}", "model.head=readout"
    loop = start_loop(tmp_path / "run", *settings)
    batch = loop.recipe.complete([row | {"position": n} for n, row in enumerate(loop.rows["train"].read(range(20)))])
    assert {target.argmax() for row in batch for _, _, target in quality.targets(row)} == {0, 1, 2}
    loop.train({"worker": "w"})

    model, folder = load(tmp_path / "run"), str(tmp_path / "run/model")
    first = {"state": "STATE", "questions": {"q": {"type": "choice", "criteria": {"a": None, "b": "c"}}}}
    encoded = model.encode(first)
    assert tiny.tokenizer().decode(encoded.prompts[0].path) == "<|start|>\na A\nb: c B\nSTATE"
    assert tiny.tokenizer().decode(encoded.state.path[encoded.state.start : encoded.state.stop]) == "STATE"
    plain = transformers.pipeline("decision", model=folder, dtype=torch.float32, decision_config=folder)
    assert numbers(ask(model, tiny.REQUESTS[0])[0]) == pytest.approx(numbers(plain(tiny.REQUESTS[0])), abs=1e-4)
    with pytest.raises(RequestError, match="trained on no fixed ones"):
        model.encode({"state": "x"})
    standard = start_loop(tmp_path / "other", *settings, "decision.prompt=standard")
    assert standard.recipe.model.encode.config.chat_template is None


def test_a_run_is_shown_beside_the_commonest_label_and_warned_of_if_it_is_no_better(trained):
    truths = [n < 70 for n in range(100)]
    lazy, good = (quality.metrics(predictions(p, truths)) for p in ([0.9] * 100, [0.1 + 0.8 * yes for yes in truths]))
    assert (lazy["baseline"], len(quality.doubts(lazy)), quality.doubts(good)) == (0.7, 1, [])
    varied = [Prediction(f"q{n}", (f"a{n}", f"b{n}"), np.eye(2)[n % 2], np.array([0.6, 0.4])) for n in range(40)]
    assert quality.baseline(varied) == 0.5
    result = json.loads((trained / "result.json").read_text())
    assert (result["metrics"]["accuracy"] > result["metrics"]["baseline"], result["warnings"]) == (True, [])
    assert result["curves"]["coverage"][0]["accuracy"] == pytest.approx(result["metrics"]["accuracy"])
    assert (trained / "coverage.png").read_bytes().startswith(b"\x89PNG")


def test_a_cutoff_keeps_its_accuracy_on_new_rows():
    chance, reached = np.random.default_rng(0), []
    for _ in range(40):
        held_out, new = (1 - chance.beta(0.3, 2.5, count) / 2 for count in (800, 100_000))
        fitted = Trained(cutoffs=thresholds.cutoffs(predictions(held_out, chance.random(800) < held_out)))
        reached.append(new[new >= fitted.cutoff(0.97)].mean())
    assert np.mean(np.array(reached) >= 0.96) >= 0.9
    assert np.mean(reached) < 0.985
    assert (fitted.cutoff(0.5), fitted.cutoff(1)) == (0, np.inf)


def test_coverage_keeps_ties_together():
    points = thresholds.coverage(predictions([0.9, 0.9, 0.2, 0.6], [True, False, False, False]))
    assert [tuple(vars(point).values()) for point in points] == [(1, 0.5, 0.6), (0.75, 2 / 3, 0.8), (0.5, 0.5, 0.9)]


def test_the_threshold_of_a_label_gives_its_best_f1():
    chance = np.random.default_rng(0)
    truths = chance.random(400) < 0.2
    chances = np.clip(0.1 + 0.25 * truths + chance.normal(0, 0.08, 400), 0, 1)
    fitted = thresholds.yes_thresholds(predictions(chances, truths) + predictions([0.99, 0.01], [True, False], "rare"))
    assert f1_score(truths, chances >= fitted["q"]) == max(f1_score(truths, chances >= n / 20) for n in range(1, 20))
    assert fitted["rare"] == fitted["q"] < 0.4


def test_unsure_answers_and_strange_texts_are_marked(trained, base):
    def served(folder, *overrides):
        return DecisionKind().serve(open_source(folder), load_settings(None, overrides), CpuBackend())

    model, strange = served(trained), ["Ловушка для снов", "∫ x² dx = x³/3 + C"]
    usual, odd = (
        model.run([model.encode({"state": x}) for x in texts])
        for texts in ([t["state"] for t in tiny.TICKETS], strange)
    )
    assert np.mean([reply.x_novelty > 1 for reply in usual]) < 0.1
    assert all(reply.x_novelty > 1 and reply.answers["desk"]["x_needs_review"] for reply in odd)
    [other] = model.run([model.encode({"state": strange[0], "questions": {"q": {"type": "noul"}}})])
    assert other.x_novelty == pytest.approx(odd[0].x_novelty, rel=0.05)
    for accuracy, is_marked in ((0.1, False), (1, True)):
        [answers] = ask(served(trained, f"decision.min_accuracy={accuracy}"), tiny.REQUESTS[0])
        assert {answer["x_needs_review"] for answer in answers.values()} == {is_marked}
    with pytest.raises(InputError, match="needs held-out figures"):
        served(base, "decision.min_accuracy=0.9")


def test_a_column_for_each_label_trains_yes_or_no_questions_with_thresholds(start_loop, tmp_path):
    rows = [
        (n, t["state"], int(t["labels"]["desk"] == "billing"), "x" * (n % 3 == 0))
        for n, t in enumerate(tiny.TICKETS[:40])
    ]
    table = write_table(tmp_path / "t.csv", [("id", "text", "Billing", "Is urgent"), *rows])
    start_loop(tmp_path / "run", f"data.train={table}", "decision.min_accuracy=0.99").train({"worker": "w"})
    fitted, [answers] = Trained.of(tmp_path / "run/model").thresholds, ask(load(tmp_path / "run"), {"state": "Hi"})
    assert list(fitted) == ["billing", "is_urgent"]
    assert [a["x_yes"] for a in answers.values()] == [answers[name]["noul"] >= at for name, at in fitted.items()]
    assert "No answer is sure enough" in json.loads((tmp_path / "run/result.json").read_text())["warnings"][-1]
