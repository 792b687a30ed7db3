"""The commands of docs/guide.md, in a shell. Only the base, the port and the lengths are the test's own."""

import csv
import json
import re
import signal
import socket
import subprocess

import pytest

from seatrial.__main__ import ROOT
from tests.support import servers, tiny
from tests.support.command import BIN, BRIEF_CHECK, LOOSE_GATE, Seatrial

pytestmark = [pytest.mark.slow, pytest.mark.extended]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((row["state"], row["labels"]["desk"]) for row in rows)])


def test_the_guide_leads_from_a_table_to_a_replaced_model_and_back(tmp_path, base):
    seatrial, jobs_port = Seatrial(tmp_path), servers.free_port()
    for name, count in (("tickets", 200), ("more_tickets", 400)):
        write_table(tmp_path / f"{name}.csv", tiny.TICKETS[:count])
    (tmp_path / "new_tickets.csv").write_text("text\nI was charged twice.\nThe app crashes.\n")
    (tmp_path / "serve.py").write_text("raise RuntimeError('a file of the user was imported')")
    checks = " ".join([*BRIEF_CHECK, *LOOSE_GATE, "quality.max_drop=1"])
    own = {
        "sentence-transformers/all-MiniLM-L6-v2": f"{base} train.steps=30",
        "127.0.0.1:8000": f"127.0.0.1:{seatrial.port}",
        "seatrial up": f"seatrial up serve.port={seatrial.port} serve.jobs_port={jobs_port}",
        "precision=fp4": f"precision=fp4 {checks}",
    }
    environment = seatrial.environment | {"PATH": f"{BIN}:{seatrial.environment['PATH']}"}

    def run_block(language, text):
        for written, used in own.items():
            text = text.replace(written, used)
        command = ["python", "-c", text] if language == "python" else ["bash", "-e", "-c", text]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    try:
        outputs = [run_block(*block) for block in BLOCKS[:-1]]
        socket.create_connection(("127.0.0.1", jobs_port)).close()
        with subprocess.Popen(
            [BIN / "seatrial", "logs", "-f"], env=environment, stdout=subprocess.PIPE, text=True
        ) as follower:
            outputs.append(run_block(*BLOCKS[-1]))
            follower.send_signal(signal.SIGTERM)
            assert "Rolled back by hand" in follower.stdout.read()
    finally:
        seatrial.kill()

    tuned, (first, second) = json.loads((tmp_path / "tuned.json").read_text()), seatrial.registry.find()
    finished = [run for run in tuned["runs"] if run["status"] == "finished"]
    assert (tuned["runs"][-1]["status"], tuned["model"]) == ("stopped", first.model)
    assert tuned["run"] == min(finished, key=lambda run: run["validation"]["brier"])["run"]
    assert f'"x_submission":"{first.id}"' in outputs[1].replace(" ", "")
    assert {"text", "label", "label_probability"} <= set(next(csv.DictReader((tmp_path / "labelled.csv").open())))
    assert (first.status, second.status, "more_tickets.csv" in outputs[4]) == ("deployed", "inactive", True)
    assert {run["run"] + "/model" for run in seatrial("runs")["runs"]} == {first.model, second.model}
    lines = seatrial("logs", second.id)["lines"]  # after `down`
    assert any(f" {second.id}: Started as process" in line for line in lines)
    assert not [line for line in lines if "/v1/systemone" in line]
