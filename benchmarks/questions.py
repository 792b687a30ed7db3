"""`python -m benchmarks.questions MODEL`: the memory for one question and for 400, on a state of 4,000 tokens."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.timing import seconds
from conf.schema import EngineSettings
from modeling.backends import machine
from modeling.backends.cpu.backend import CpuBackend
from modeling.folder.source import open_source
from modeling.kinds.lookup import load_model
from modeling.kinds.samples import PROSE
from modeling.network.loading import load_tokenizer

STATE_TOKENS = 4000


def ask(folder: str, count: int) -> str:
    machine.claim()
    model = load_model(source := open_source(folder), "decision", EngineSettings(), backend := CpuBackend())
    tokenizer = load_tokenizer(source)
    state = tokenizer.decode(tokenizer.encode(PROSE.read_text(encoding="utf-8") * 2)[:STATE_TOKENS])
    questions = {str(n): {"type": "noul", "instructions": f"Is item {n} named in the text?"} for n in range(count)}
    model.run([model.encode({"state": "Hello", "questions": {"q": {"type": "noul"}}})])  # its cache takes its memory
    loaded = backend.resident_bytes()
    taken = seconds(lambda: model.run([model.encode({"state": state, "questions": questions})]))
    peak = backend.peak_memory()["peak_rss_bytes"]
    return f"{count} questions: {taken:.1f} s, and a peak of {peak >> 20:,} MiB, from {loaded >> 20:,} before"


def main(folder: str) -> None:
    for count in (1, 400):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(ask, folder, count).result(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
