import contextlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from conf.load import load
from conf.schema import QuantSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.writer import Export
from modeling.folder.manifest import read_manifest
from modeling.folder.source import open_source
from modeling.kinds.lookup import load_model, uncached
from modeling.kinds.samples import SAMPLES, read_samples
from registry.preferences import Preferences
from registry.store import Registry
from registry.submission import Cause, Status
from tests.support import tiny
from train.loop.step import Loop
from train.run.plan import Plan, prepare_run

REQUEST = {"state": "Where is my parcel?"}


def train(out, recipe, *overrides, pause_at=None):
    run = prepare_run(load(recipe, [f"out={out}", "train.steps=2", "train.batch_size=4", *overrides]))
    Loop(run, Plan.from_json(run.read_plan()), Path(out, "data"), CpuBackend()).train({"worker": "w"}, pause_at)


def write():
    tiny.save(Path("base"), num_hidden_layers=1, intermediate_size=64)
    tickets = f"data.train={tiny.write_rows(Path('tickets.jsonl'), tiny.TICKETS[:12])}"
    language = "model.base=base", "model.lora_rank=2", "chat.cache_mb=8"
    train("paused", "decision", tickets, "model.head=readout", *language, pause_at=1)
    train("joint", "decision", tickets, *language)
    more = tiny.write_rows(Path("more.jsonl"), tiny.TICKETS[:40])
    held = tiny.write_rows(Path("held.jsonl"), tiny.TICKETS[40:56])
    train(
        "marking", "decision", f"data.train={more}", f"data.validation={held}", "decision.min_accuracy=0.5", *language
    )
    [reply] = (model := load_model(open_source("marking"), "decision", uncached("fp32"))).run([model.encode(REQUEST)])
    Path("marking.json").write_text(json.dumps({"request": REQUEST, "reply": reply.to_json()}))
    train("sft", "sft", *language)
    source = open_source("sft")
    gate = QuantSettings(method="nearest", min_agreement=0, max_kl=10)
    Export(source, "chat", read_samples(source.folder, "chat")).to_fp4(Path("fp4"), gate)
    for finished in Path().glob("*/result.json"):
        for checkpoint in finished.parent.glob("checkpoints/*"):
            checkpoint.unlink()

    registry = Registry("sqlite:///registry.db")
    live, retired = (registry.create("fp4", "bot", "fp4", load(None, ["kind=chat", "slo.p95_ms=750"])).id for _ in "ab")
    registry.move(live, Status.DEPLOYED, "Passed.", ramp=0.25)
    registry.flag(live, Cause.CHECKS, "Spared.")
    registry.move(retired, Status.INACTIVE, "Too slow.", {"requests": 60})
    registry.vote("a b", "bot", live, retired)
    for request, id in (("a", live), ("b", retired)):
        Preferences(registry.engine).keep(request, id, [{"role": "user", "content": "Hi"}], f"Reply {request}")
    Preferences(registry.engine).pair("a b", "bot", "a", "b")
    registry.engine.dispose()


def make_paths_relative():
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", "./").replace(f"{SAMPLES}/", ""))
    for path in Path().rglob("seatrial.json"):
        read_manifest(path.parent).write(path.parent)


if __name__ == "__main__":
    with (
        tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "x:xz") as archive,
        tempfile.TemporaryDirectory() as os.environ["SEATRIAL_HOME"],
        contextlib.chdir(os.environ["SEATRIAL_HOME"]),
    ):
        write()
        make_paths_relative()
        archive.add(".")
