"""`seatrial predict`, and the other commands that take a submission for a model."""

import csv
import datetime
import json
import time
import tracemalloc

import openpyxl
import pandas
import pytest

from tests.support import tiny
from tests.support.command import Seatrial
from tests.support.decisions import ask, load
from tests.support.gateway import Gateway
from train.predict.worker import Worker

TEXTS = [ticket["state"] for ticket in tiny.TICKETS]


def write_texts(path, count):
    return tiny.write_rows(path, ({"n": n, "text": f"{TEXTS[n % len(TEXTS)]} {n}"} for n in range(count)))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_row_and_column_stays_and_bad_rows_are_reported(command, trained, tmp_path):
    rows = [
        ["007", TEXTS[0], "kept", "a"],
        ["8", "", "", "b"],
        ["9", "long " * 3000, "", ""],
        ["10", "Zwei\nZeilen; ü", "", "d"],
    ]
    with (source := tmp_path / "in.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Export"], ["Ticket ID", "Text", "Desk", "Ticket ID"], *rows, [*"abcde"]]
        )
    result = command("predict", trained, source, tmp_path / "out.csv")
    header, *written = csv.reader((tmp_path / "out.csv").open(newline=""))
    assert (result.exit_status, result.data["rows"], result.data["failed"]) == (0, 5, 3)
    assert "in.csv, line 4: its text is empty" in result.data["errors"][0]
    assert header[:4] == ["Ticket ID", "Text", "Desk", "Ticket ID"]
    assert [row[:4] for row in written] == [*rows, ["a", "b", "c", "d;e"]]
    assert [bool(row[header.index("error")]) for row in written] == [False, True, True, False, True]
    first, [expected] = dict(zip(header, written[0], strict=True)), ask(load(trained), {"state": TEXTS[0]})
    assert first["predicted_desk"] == expected["desk"]["choice"]
    assert float(first["predicted_desk_probability"]) == pytest.approx(
        max(expected["desk"]["probabilities"].values()), abs=0.01
    )
    assert {*expected, "needs_review", "novelty"} - {"desk"} < set(header)


def test_each_format_holds_the_same_and_a_formula_stays_text(command, trained, tmp_path):
    (book := openpyxl.Workbook()).active.append(["text", "amount", "day"])
    for row in (["=1+1", -2.5, datetime.datetime(2026, 1, 2)], ["-5 euros, again", 3, None]):
        book.active.append(row)
    book.active["A2"].data_type = "s"
    book.save(source := tmp_path / "in.xlsx")
    for name in ("a.xlsx", "a.parquet", "a.json", "a.jsonl.gz", "a.tsv"):
        assert command("predict", trained, source, tmp_path / name).data["failed"] == 0
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells[:3]] == [
        ("=1+1", "s"),
        (-2.5, "n"),
        (datetime.datetime(2026, 1, 2), "d"),
    ]
    frames = [
        pandas.read_parquet(tmp_path / "a.parquet"),
        pandas.read_json(tmp_path / "a.json"),
        pandas.read_json(tmp_path / "a.jsonl.gz", lines=True),
    ]
    assert [list(frame.text) for frame in frames] == [["=1+1", "-5 euros, again"]] * 3
    assert list((table := pandas.read_csv(tmp_path / "a.tsv", sep="\t")).text) == ["'=1+1", "-5 euros, again"]
    assert all(list(frame.desk) == list(table.desk) for frame in frames)


def test_rows_may_differ_in_their_fields_and_questions(command, trained, tmp_path):
    own = {"state": "Hi", "questions": {"rude": {"type": "noul"}}, "n": "two"}
    (source := tmp_path / "in.jsonl").write_text(
        f'{{"text": "Hi", "n": 1}}\n{{broken\n{json.dumps(own)}\n{{"text": "\\ud800"}}\n'
    )
    assert command("predict", trained, source, tmp_path / "out.jsonl").data["failed"] == 2
    first, broken, last, _ = lines(tmp_path / "out.jsonl")
    assert (first["n"], broken["unread"], type(last["rude"]), "desk" in last) == (1, "{broken", bool, False)
    assert command("predict", trained, source, tmp_path / "out.parquet").exit_status == 0
    assert list(pandas.read_parquet(tmp_path / "out.parquet").n.dropna()) == ["1", "two"]
    (source := tmp_path / "one.csv").write_text("Text\nHello, is anyone there?\nMy card, again\n")
    command("predict", trained, source, tmp_path / "one.jsonl")
    assert [row["Text"] for row in lines(tmp_path / "one.jsonl")] == ["Hello, is anyone there?", "My card, again"]


def test_mistakes_are_refused_before_any_work(command, trained, base, tmp_path):
    source = write_texts(tmp_path / "in.jsonl", 2)
    (unnamed := tmp_path / "in.csv").write_text("subject,remark\na,b\n")
    cases = {
        (trained, source, source): "already exists",
        (trained, source, tmp_path / "out.pdf"): "has no known format",
        (trained, unnamed, tmp_path / "out.csv"): "set data.text_column",
        (base, source, tmp_path / "out.csv"): "trained on no fixed ones",
    }
    for arguments, message in cases.items():
        result = command("predict", *arguments)
        assert (result.exit_status, message in result.data["error"]) == (2, True), result.data
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "in.jsonl"]


def test_a_job_goes_on_where_it_stood_unless_its_file_has_changed(command, trained, tmp_path, monkeypatch):
    source, answer, asked = write_texts(tmp_path / "in.jsonl", 100), Worker.__call__, []

    def interrupted(out):
        def until_the_third_chunk(worker, questions):
            if len(questions) > 32:
                raise KeyboardInterrupt
            return answer(worker, questions)

        monkeypatch.setattr(Worker, "__call__", until_the_third_chunk)
        assert (command("predict", trained, source, out).exit_status, out.exists()) == (130, False)
        with out.with_name(f"{out.name}.partial").open("a") as journal:
            journal.write('{"desk": "cut sh')
        monkeypatch.setattr(
            Worker, "__call__", lambda worker, questions: asked.extend(questions) or answer(worker, questions)
        )
        return out

    assert (
        command("predict", trained, source, interrupted(tmp_path / "a.jsonl")).data["resumed_from"]
        == 100 - len(asked)
        == 48
    )
    command("predict", trained, source, tmp_path / "whole.jsonl")
    assert [(r["n"], r["desk"]) for r in lines(tmp_path / "a.jsonl")] == [
        (r["n"], r["desk"]) for r in lines(tmp_path / "whole.jsonl")
    ]
    interrupted(tmp_path / "b.jsonl")
    assert command("predict", trained, write_texts(source, 60), tmp_path / "b.jsonl").data["resumed_from"] == 0
    assert sorted(path.name for path in tmp_path.glob("*.jsonl*")) == ["a.jsonl", "b.jsonl", "in.jsonl", "whole.jsonl"]


def test_memory_does_not_grow_with_the_file(command, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(Worker, "__init__", lambda *_: None)
    monkeypatch.setattr(Worker, "__call__", lambda _, questions: [{"desk": "x" * 200} for _ in questions])
    monkeypatch.setattr("train.predict.job.CHUNK_ROWS", (16, 64))

    def peak(count):
        source = write_texts(tmp_path / "in.jsonl", count)
        tracemalloc.start()
        command("predict", trained, source, tmp_path / f"{count}.csv")
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(5000) < peak(500) + 300_000


def test_a_chat_model_replies_to_each_row(command, chatty, tmp_path):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Old reply"}]
    source = tiny.write_rows(tmp_path / "in.jsonl", [{"prompt": "Hello"}, {"messages": messages}, {"other": 1}])
    result = command(
        "predict", chatty, source, tmp_path / "out.jsonl", "chat.temperature=0", "chat.max_tokens=8", "chat.cache_mb=8"
    )
    first, second, third = lines(tmp_path / "out.jsonl")
    assert (first["reply"], second["messages"], result.data["failed"]) == (second["reply"], messages, 1)
    assert first["reply"] and "needs a `prompt`" in third["error"]


def test_a_submissions_id_or_name_stands_for_its_model(command, trained, tickets, tmp_path):
    command("export", trained, tmp_path / "whole")
    (gateway := Gateway(tmp_path / "whole")).add("triage", precision="fp4")
    id = gateway.add("triage", "decision.min_accuracy=1")
    assert command("predict", "triage", write_texts(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl").exit_status == 0
    assert [row["needs_review"] for row in lines(tmp_path / "out.jsonl")] == [True] * 3  # by its own setting
    report = command("eval", id, f"data.test={tickets}").data
    assert (report["coverage"][0]["coverage"], report["metrics"]["kept"]) == (1, 0)
    assert command("export", "triage", tmp_path / "exported").exit_status == 0
    assert ask(load(tmp_path / "exported"), {"state": "Hi"})[0].keys() == tiny.REQUESTS[0]["questions"].keys()
    gateway.registry.move(id, "torndown", "By hand.")
    assert "is torndown" in command("eval", id).data["error"]


@pytest.mark.slow
def test_a_killed_job_ends_on_two_workers_of_a_cluster(trained, command, tmp_path):
    seatrial, source, out = Seatrial(tmp_path), write_texts(tmp_path / "in.jsonl", 2500), tmp_path / "out.jsonl"
    process, journal = seatrial.start("predict", trained, source, out), tmp_path / "out.jsonl.partial"
    while process.poll() is None and not (journal.exists() and journal.read_text().count("\n") > 40):
        time.sleep(0.01)
    process.kill()
    process.communicate()
    assert 40 <= seatrial("predict", trained, source, out, "predict.workers=2")["resumed_from"] < 2000
    command("predict", trained, source, tmp_path / "here.jsonl")
    pairs = list(zip(lines(out), lines(tmp_path / "here.jsonl"), strict=True))
    assert all(
        one["n"] == other["n"] and one["novelty"] == pytest.approx(other["novelty"], rel=0.1, abs=0.02)
        for one, other in pairs
    )
    assert seatrial.processes() == []
