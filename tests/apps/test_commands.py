"""Commands that need no cluster, or that must end before they start one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from safetensors import SafetensorError

from tests.support import tiny


def test_mistakes_end_with_one_line_and_status_2_before_any_training(command, base, tickets, tmp_path):
    unknown = tiny.write_rows(tmp_path / "bad.jsonl", [tiny.TICKETS[0], tiny.TICKETS[1] | {"labels": {"desk": "moon"}}])
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        cases = {
            "data.train=nowhere.csv": "There is no file nowhere.csv.",
            "train.stpes=3": "did you mean 'train.steps'?",
            f"data.train={unknown}": "line 2: the label 'moon' is not an option of 'desk'",
            "quality.data=nowhere.csv": "there is no such file",
            "stress.inputs=nowhere.jsonl": "cannot be read",
            "stress.reply_tokens=9": "does not apply to the kind decision",
            "watch.webhook=slack": "use an http:// or https:// URL",
            f"serve.port={port}": f"Port {port} is in use",
        }
        for mistake, message in cases.items():
            result = command("run", f"model.base={base}", f"data.train={tickets}", f"serve.port={port + 1}", mistake)
            assert (result.exit_status, "\n" in result.data["error"]) == (2, False)
            assert message in result.data["error"]


def test_a_setting_is_not_taken_for_the_place_to_write_to(command, trained, tickets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, *rest in (("quantize", "kind=chat"), ("export", "out=bf16"), ("predict", tickets, "engine.threads=1")):
        result = command(name, trained / "model", *rest)
        assert (result.exit_status, "is a setting" in result.data["error"]) == (2, True)
    assert not list(tmp_path.glob("*=*"))
    assert command("export", trained / "model", "day=monday").exit_status == 0
    assert (tmp_path / "day=monday/config.json").exists()


def test_help_imports_no_heavy_library():
    code = "import sys, apps.cli, apps.cluster.connection; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_eval_gives_figures_for_each_question_and_a_plot(command, trained, tickets):
    report = command("eval", trained / "model", f"data.test={tickets}").data
    assert set(report["questions"]) == set(tiny.TICKETS[0]["questions"])
    assert (report["metrics"]["answers"], report["metrics"]["accuracy"] > 0.6) == (120, True)
    assert Path(report["plot"]).read_bytes().startswith(b"\x89PNG")


def test_audit_passes_a_finished_run_and_refuses_a_folder_that_is_none(command, trained, tmp_path):
    assert command("audit", trained).data["status"] == "passed"
    assert command("audit", tmp_path).exit_status == 2


@pytest.mark.slow
def test_bench_sets_both_precisions_side_by_side_on_a_bare_box(tmp_path):
    tiny.model().config.save_pretrained(tmp_path)
    absent = "import sys; sys.modules.update(dict.fromkeys(['ray', 'omegaconf', 'pydantic', 'fastapi']))"
    code = f"{absent}; import modeling.bench.__main__ as bench; bench.main(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, tmp_path, "--seconds=0", f"--json={tmp_path}/out"], check=True)
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert results["fp4"]["linear_bytes"] < 0.4 * results["bf16"]["linear_bytes"]
    assert "FP4 weights" in results["fp4"]["kernels"][0]
    assert len(results["fp4"]["batches"]["8"]["latencies_ms"]) == 6


def test_the_users_own_packages_hide_none_of_ours(tmp_path):
    for name in ("train.py", "serve.py", "conf/__init__.py", "apps/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise RuntimeError")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-m", "seatrial", "settings", "--json"], cwd=tmp_path, env=environment
    )
    assert json.loads(output)["recipe"] == "decision"


def test_a_full_disk_gives_one_line_and_leaves_no_folder(command, trained, tmp_path, monkeypatch):
    def full(*_):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    monkeypatch.setattr("modeling.kinds.samples.Samples.write", full)
    result = command("export", trained / "model", tmp_path / "exports/out")
    assert (result.exit_status, result.data["error"]) == (1, "The disk is full: free some, and try again.")
    assert list((tmp_path / "exports").iterdir()) == []


def test_a_model_that_does_not_fit_is_refused_before_it_is_loaded(command, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("it loaded"))
    result = command("export", trained / "model", tmp_path / "out")
    assert (result.exit_status, "of memory are free" in result.data["error"]) == (2, True)


def test_a_truncated_model_from_another_tool_gives_one_line(command, tmp_path):
    weights = tiny.save(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    result = command("export", weights.parent, tmp_path / "out", "kind=chat")
    assert (result.exit_status, "do not load" in result.data["error"]) == (2, True)


def test_a_reward_model_is_exported_as_a_folder_that_transformers_loads(command, start_loop, tmp_path):
    start_loop(tmp_path / "run", "train.steps=1", recipe="reward").train({"worker": "w"})
    assert command("export", tmp_path / "run", tmp_path / "out").exit_status == 0
    assert transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out").config.num_labels == 1
