import functools
import http.server
import json
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.errors import InputError
from conf.load import load
from conf.schema import DataSettings
from modeling.kinds.samples import SAMPLES
from tests.support import tiny
from train.data.decisions import DecisionReader
from train.data.files import fetched
from train.data.order import batch_at, hold_out, share_out
from train.run.plan import make_plan

CLEAN = 'text,label\n"Hello, world",NA\n"two\nlines",007\nПривет; мир,TRUE\nagain,NA\n'
TEXTS, LABELS = ["Hello, world", "two\nlines", "Привет; мир", "again"], ["NA", "007", "TRUE", "NA"]


def read(name, **settings):
    with fetched(str(name), settings.get("encoding", "utf-8")) as file:
        return [row for _, row in DecisionReader(DataSettings(**settings))(file)]


def saved(tmp_path, content, name="data.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def check_table(rows):
    assert [row["input"]["state"] for row in rows] == TEXTS
    assert [row["targets"] for row in rows] == [{"label": {label: 1}} for label in LABELS]
    assert list(rows[0]["input"]["questions"]["label"]["criteria"]) == ["007", "NA", "TRUE"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'Text;Label\nHello, world;NA\n"two\nlines";007\n"Привет; мир";TRUE\nagain;na\n',
        ' TEXT \t label\nHello, world\t NA \n\n"two\nlines"\t007\n\t\nПривет; мир\tTRUE\nagain\tNA',
        "Tickets, March\n\n" + CLEAN + ",\n,\n",
        "sep=,\n" + CLEAN.replace("again", "text,label\nagain"),
        'id,label,text,\n1,NA,"Hello, world",\n2,007,"two\nlines",\n3,TRUE,Привет; мир,\n4,NA,again,\n',
        CLEAN.replace("text,", "complaint,"),
        CLEAN.replace('lines",', 'lines" , '),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    check_table(read(saved(tmp_path, content)))


@pytest.mark.parametrize("separator", ",\t|")
def test_a_text_that_begins_with_a_quotation_keeps_its_quotes(tmp_path, separator):
    content = 'text,label\n"Hello" she said,"a ""b"""\n"One" or "two",c\n'.replace(",", separator)
    rows = read(saved(tmp_path, content))
    assert [row["input"]["state"] for row in rows] == ['"Hello" she said', '"One" or "two"']
    assert [row["targets"]["label"] for row in rows] == [{'a "b"': 1}, {"c": 1}]


def test_a_table_reads_the_same_from_json_lines_parquet_and_a_url(tmp_path):
    records = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    check_table(read(tiny.write_rows(tmp_path / "data.jsonl", records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "data.parquet")
    check_table(read(tmp_path / "data.parquet"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        check_table(read(f"{url}/data.parquet?version=2"))
        with pytest.raises(InputError, match="could not be fetched"):
            read(f"{url}/absent.csv")
        server.shutdown()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "is not UTF-8"),
        ("a,b\nx,y\n", r"there is no text among its columns \(a, b\): set data.text_column"),
        ("text,label,category\nx,y,z\n", "label or category could each be the label"),
        ("text,label,Label\nx,y,z\n", "two columns named 'label'"),
        (CLEAN + "Hello, world,NA\n", "line 7: it has more cells than the header"),
        (CLEAN + "no label,\n", "line 7: its label is empty"),
        (CLEAN + "no label\n", "line 7: its label is empty"),
        (CLEAN + '"open quote,NA\nnext,007\n', "line 7: a quote is left open"),
        ('label,text\na,x\nb,"open\na,swallowed\n', "line 3: a quote is left open"),
        ('text,label\n"one,a\nswallowed,b\n"two,a\nx,b\n', "line 2: a quote is left open"),
        ("text,label\nx,a\ny,a\n", "only one label"),
        ("ticket_id,text\n1,x\n2,y\n", "there is no label"),
        ("ticket,text\n" + "".join(f"T{row},x\n" for row in range(9)), "there is no label"),
        ('text,label\na,billing\nb,refund\nc,"billing,refund"\n', "data.label_separator=','"),
        ("text,label\na,x|y\nb,y | x\n", "data.label_separator"),
        ("text,label\na,\"['x', 'x']\"\n", "a label twice"),
    ],
)
def test_an_unclear_table_gets_a_message_that_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.json", json.dumps([{"text": "a", "labels": x} for x in (["refund"], ["billing", "refund"], [])]), {}),
        ("a.csv", "text,labels\na,['refund']\nb,\"['billing', 'refund']\"\nc,[]\n", {}),
        ("a.csv", 'text,labels\na,refund\nb,"Refund, billing"\nc,\n', {"label_separator": ","}),
    ],
)
def test_several_labels_in_a_row_are_a_yes_or_no_for_each_label(tmp_path, name, content, settings):
    rows = read(saved(tmp_path, content, name), **settings)
    assert [q["type"] for q in rows[0]["input"]["questions"].values()] == ["noul", "noul"]
    found = [{label for label, target in row["targets"].items() if target == {"true": 1}} for row in rows]
    assert found == [{"refund"}, {"billing", "refund"}, set()]


def test_a_label_may_hold_a_comma(tmp_path):
    table = 'text,label\na,"Food, drink"\nb,Travel\nc,Food\n'
    assert len(read(saved(tmp_path, table))[0]["input"]["questions"]["label"]["criteria"]) == 3
    rows = read(saved(tmp_path, table + "d,drink\n"), label_separator="none")
    assert rows[0]["targets"] == {"label": {"Food, drink": 1}}


QUESTIONS = tiny.TICKETS[0]["questions"]
PLAIN = {"desk": "delivery", "refund": True, "mood": 2}
ONE_HOT = {"desk": {"delivery": 1.0}, "refund": {"true": 1.0}, "mood": {"2": 1.0}}


@pytest.mark.parametrize(
    "row",
    [
        {"labels": PLAIN},
        {"expected": {"desk": "Delivery", "refund": "yes", "mood": "furious"}},
        {"questions": {name: question | {"label": PLAIN[name]} for name, question in QUESTIONS.items()}},
        {"gold": {name: {"probabilities": target} for name, target in ONE_HOT.items()}},
        {"labels": {"desk": {"delivery": 1}, "refund": 1, "mood": [0, 0, 1]}},
        {
            "answers": {
                "desk": {"type": "choice", "choice": "delivery"},
                "refund": {"noul": 1.0},
                "mood": {"score": 2.0},
            }
        },
    ],
)
def test_every_layout_of_labels_gives_the_same_targets(tmp_path, row):
    [found] = read(tiny.write_rows(tmp_path / "rows.jsonl", [{"state": "s", "questions": QUESTIONS} | row]))
    assert {name: {k: p for k, p in target.items() if p} for name, target in found["targets"].items()} == ONE_HOT


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"labels": {"desk": "legal"}}, "the label 'legal' is not an option of 'desk'"),
        ({"labels": {"mood": 3}}, "the label 3 is not an option of 'mood'"),
        ({"labels": {"dusk": "billing"}}, "a label for 'dusk'"),
        ({"labels": {"desk": {"billing": 0.2}}}, "add up to 1"),
        ({"labels": None}, "has no label"),
        ({"state": None}, "has no text"),
        ("[", "not a JSON object"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    bad = line if isinstance(line, str) else json.dumps(tiny.TICKETS[0] | line)
    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{message}"):
        read(saved(tmp_path, f"{json.dumps(tiny.TICKETS[0])}\n\n{bad}\n", "rows.jsonl"))


def plan_for(base, tmp_path, *overrides):
    return make_plan(load("decision", [f"model.base={base}", *overrides]), tmp_path)


def test_a_test_table_may_not_bring_a_new_label(base, tmp_path):
    files = f"data.train={saved(tmp_path, CLEAN)}", f"data.test={saved(tmp_path, CLEAN + 'x,new', 'test.csv')}"
    with pytest.raises(InputError, match="test.csv, line 7: the label 'new' is not an option"):
        plan_for(base, tmp_path, *files)


def test_rows_that_are_too_long_or_also_in_the_test_file_are_reported(base, tmp_path, caplog):
    long = tiny.TICKETS[0] | {"state": "word " * 2000}
    data = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.TICKETS[:10], long, long])
    plan = plan_for(base, tmp_path, f"data.train={data}", f"data.test={data}")
    assert (plan.data["train"].rows, plan.data["train"].too_long) == (10, 2)
    assert "left out 2 rows that are too long (first at lines 11, 12)" in caplog.text
    assert "9 rows of" in caplog.text
    with pytest.raises(InputError, match="all 1 are longer"):
        plan_for(base, tmp_path, f"data.train={tiny.write_rows(data, [long])}")


def test_a_table_that_grew_by_rows_and_labels_trains_on_no_row_that_was_held_out(base, tmp_path):
    def texts(rows, labels, seed):
        table = "text,label\n" + "".join(f"ticket {row},class {row % labels}\n" for row in reversed(range(rows)))
        plan = plan_for(base, tmp_path, f"data.train={saved(tmp_path, table)}", f"train.seed={seed}")
        return [
            {row["input"]["state"] for row in part.read(range(len(part)))} for part in plan.splits(tmp_path).values()
        ]

    (trained, held), (trained_later, held_later) = texts(100, 2, seed=0), texts(200, 3, seed=1)
    assert (trained < trained_later, held < held_later, held_later.isdisjoint(trained_later)) == (True, True, True)


def test_past_the_most_validation_rows_a_held_out_row_is_still_not_trained_on():
    keys = np.random.default_rng(0).integers(2**64, size=30_000, dtype=np.uint64)
    (_, held), (trained, held_later) = hold_out(keys[:8000], 0.1), hold_out(keys, 0.1)
    assert (len(held), len(held_later), len(trained)) == (
        pytest.approx(800, abs=80),
        1000,
        pytest.approx(27_000, abs=200),
    )
    assert not np.isin(held, trained).any()
    assert [[*map(len, hold_out(np.array(few, np.uint64), 0.1))] for few in ([1, 2], [2**63, 2**63 + 1], [7, 7])] == [
        [1, 1]
    ] * 3


def test_the_sample_test_rows_share_no_sentence_with_its_training_rows():
    def sentences(name):
        states = (json.loads(line)["state"] for line in (SAMPLES / name).read_text().splitlines())
        return {part.strip() for state in states for part in state.translate(str.maketrans("?!", "..")).split(".")} - {
            ""
        }

    assert sentences("decision_train.jsonl").isdisjoint(sentences("decision_test.jsonl"))


@given(st.integers(1, 30), st.integers(1, 8))
def test_each_epoch_holds_each_row_once(rows, size):
    seen = [row for step in range(2 * rows) for row in batch_at(step * size, size, rows, seed=3)]
    assert sorted(seen[:rows]) == sorted(seen[rows : 2 * rows]) == list(range(rows))


@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 9))
def test_workers_get_equally_many_pieces_and_every_row_once(count, workers, most):
    shares = [share_out(count, workers, rank, most) for rank in range(workers)]
    assert len({len(pieces) for pieces in shares}) == 1
    assert max(len(piece) for pieces in shares for piece in pieces) <= most
    assert [row for pieces in shares for piece in pieces for row in piece] == list(range(count))


def test_columns_of_marks_are_labels_and_a_stray_cell_is_named(tmp_path):
    table = "row,review,Spam,Late,note\n1,a,1,no,\n2,b,0,YES,\n3,c,,,\n4,d,1.0,TRUE,\n"
    said_yes = [
        [name for name, target in row["targets"].items() if "true" in target] for row in read(saved(tmp_path, table))
    ]
    assert said_yes == [["spam"], ["late"], [], ["spam", "late"]]
    with pytest.raises(InputError, match="line 6: its cell in 'late' must be 0 or 1"):
        read(saved(tmp_path, table + "5,e,0,maybe,\n"))
