"""What needs no cluster. `tests/end_to_end/test_guide.py` has the rest."""

import json
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

import seatrial
from seatrial.frames import as_file
from tests.support import tiny
from train.data.files import DataFile
from train.data.records import read_records

USERS_SCRIPT = """
import json, sys
import conf, seatrial

with seatrial.load(sys.argv[1]) as model:
    print(json.dumps([model.predict(json.loads(sys.argv[2])), conf.OWN, "torch" in sys.modules]))
"""


def test_a_users_train_py_gets_the_answers_of_the_command_and_keeps_its_own_modules(trained, command, tmp_path):
    (tmp_path / "train.py").write_text(USERS_SCRIPT)
    (tmp_path / "conf.py").write_text("OWN = 'mine'")
    texts = [row["state"] for row in tiny.TICKETS[:3]]
    arguments = [sys.executable, "train.py", trained, json.dumps([*texts[:2], {"Text": texts[2]}, None])]
    answers, own, has_torch = json.loads(subprocess.check_output(arguments, cwd=tmp_path))
    command(
        "predict", trained, tiny.write_rows(tmp_path / "in.jsonl", [{"text": x} for x in texts]), tmp_path / "out.jsonl"
    )
    for answer, line in zip(answers, (tmp_path / "out.jsonl").read_text().splitlines(), strict=False):
        assert answer == pytest.approx({key: x for key, x in json.loads(line).items() if key != "text"}, abs=1e-3)
    assert (list(answers[3]), own, has_torch) == (["error"], "mine", False)


def test_files_that_are_named_like_an_option_or_a_setting_are_files(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "-in.jsonl", [{"text": tiny.TICKETS[0]["state"]}])
    seatrial.predict(trained, "-in.jsonl", "out=1.jsonl")
    assert json.loads((tmp_path / "out=1.jsonl").read_text())["desk"] in {x["labels"]["desk"] for x in tiny.TICKETS}


def test_a_mistake_raises_our_error_with_the_commands_message():
    with pytest.raises(seatrial.InputError, match="did you mean 'train.steps'"):
        seatrial.train(settings={"train.stpes": 3})
    with pytest.raises(seatrial.InputError, match="one type in each column"):
        seatrial.train(pandas.DataFrame({"text": ["a", 1], "label": ["x", "y"]}))


def test_a_filtered_data_frame_gives_its_rows_and_no_index():
    rows = [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]
    for data in (pandas.DataFrame(rows, index=[7, 3]), rows):
        with as_file(data) as name:
            assert [dict(record.fields) for record in read_records(DataFile(name, Path(name)), ())] == rows
