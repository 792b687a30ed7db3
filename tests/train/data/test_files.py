"""Ordinary files: each way of saving the same rows reads as those rows."""

import gzip
import json
import re

import fsspec
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.errors import InputError
from conf.load import load
from tests.train.data.test_data import CLEAN, LABELS, TEXTS, check_table, read, saved
from train.data import tables, text
from train.data.files import DataFile
from train.data.records import read_records

RECORDS = [{"text": one, "label": label} for one, label in zip(TEXTS, LABELS, strict=True)]
LINES = [json.dumps(record) + "\n" for record in RECORDS]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RECORDS).encode()),
        ("a.JSON", ("\ufeff\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False)).encode()),
        ("a.json.gz", gzip.compress(json.dumps(RECORDS).encode())),
        ("a.jsonl.gz", gzip.compress("".join(LINES).encode())),
        ("a.csv.GZ", gzip.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrays_and_gzip_read_as_the_plain_file(tmp_path, name, content):
    check_table(read(saved(tmp_path, content, name)))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(st.lists(VALUES, max_size=4), st.integers(1, 40))
def test_an_array_gives_the_values_of_the_json_module_wherever_a_chunk_ends(tmp_path_factory, values, chunk):
    (path := tmp_path_factory.getbasetemp() / "array.json").write_text(json.dumps([{"v": v} for v in values]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK", chunk)
        found = [dict(record.fields) for record in read_records(DataFile("", path), ())]
    assert found == json.loads(path.read_text())


def test_a_workbook_reads_as_its_table(tmp_path):
    rows = [
        ["Tickets, March"],
        [],
        ["Text", "Label"],
        *([one, label] for one, label in zip(TEXTS, LABELS, strict=True)),
    ]
    rows[5][1] = True
    check_table(read(workbook(tmp_path / "a.xlsx", notes=[["Ask", "first"]], rows=[*rows, [None, None]])))
    found = read(workbook(tmp_path / "b.xlsx", rows=[["text", "label"], ["a", 1.0], [12, 2]]))
    assert [(row["input"]["state"], *row["targets"]["label"]) for row in found] == [("a", "1"), ("12", "2")]
    with pytest.raises(InputError, match="sheets march and april"):
        read(workbook(tmp_path / "c.xlsx", march=rows, april=rows))


def test_a_workbook_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_WORKBOOK", 1000)
    with pytest.raises(InputError, match="save it as CSV"):
        read(workbook(tmp_path / "a.xlsx", rows=[["text", "label"]]))


def test_shards_read_as_one_file_from_a_folder_a_glob_and_a_url(tmp_path):
    remote = fsspec.filesystem("memory")
    for number, line in zip((1, 2, 10, 11), LINES, strict=True):
        saved(tmp_path, line, f"train-{number}.jsonl")
        remote.pipe(f"/shards/part-{number:02}.jsonl", line.encode())
    saved(tmp_path, "# Tickets", "README.md")
    for name in (tmp_path, tmp_path / "train-*", "memory://shards", "memory://shards/*.jsonl"):
        check_table(read(name))
    saved(tmp_path, LINES[0] + "{\n", "test-1.jsonl")
    with pytest.raises(InputError, match="holds test and train files: pick some by a glob"):
        read(tmp_path)
    with pytest.raises(InputError, match="test-1.jsonl, line 2"):
        read(tmp_path / "*.jsonl")
    with pytest.raises(InputError, match="There is no file"):
        read(tmp_path / "*.csv")


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-be"])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding):
    for name, content in (("a.csv", CLEAN), ("a.json", json.dumps(RECORDS, ensure_ascii=False))):
        path = saved(tmp_path, ("\ufeff" * encoding.endswith("be") + content).encode(encoding), name)
        check_table(read(path, encoding=encoding))
        with pytest.raises(InputError, match="is not UTF-8.*data.encoding"):
            read(path)
    with pytest.raises(InputError, match="data.encoding=zip is not valid"):
        load(None, ["data.encoding=zip"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps(RECORDS)[:-20], "row 4: the JSON array is damaged"),
        ("a.json", json.dumps(RECORDS) + "[]", "row 5: the JSON array is damaged"),
        ("a.json", json.dumps([RECORDS[0], "text"]), "row 2: not a JSON object"),
        ("a.json", '[{"text":' + "[" * 3_000_000, "row 1: it is nested more than 64 levels"),
        ("a.json", '[{"text":"' + "x" * 9_000_000, "row 1: it is longer than"),
        ("a.csv.gz", CLEAN, "not a whole gzip file"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "not a whole gzip file"),
        ("a.xlsx", CLEAN, "not a workbook"),
        ("a.xls", CLEAN, "is a .xls file"),
    ],
    ids=range(9),
)
def test_a_damaged_file_gets_a_message_that_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(saved(tmp_path, content, name))
