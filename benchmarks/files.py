"""`python -m benchmarks.files`: time and peak memory to read and stage the same rows as JSON Lines and as one array."""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.timing import seconds
from modeling.backends.cpu.backend import CpuBackend
from train.data.chats import read_conversations
from train.data.staging import stage

ROWS = 500_000


def staged(path: Path) -> tuple[float, float, float]:
    """Returns the seconds, and the peak MiB before and after. Rows are not tokenised, which is the same for both."""
    before = CpuBackend().peak_memory()["peak_rss_bytes"]
    time = seconds(lambda: stage(str(path), read_conversations, lambda row: 1, path.with_suffix(".arrow")))
    return time, before / 2**20, CpuBackend().peak_memory()["peak_rss_bytes"] / 2**20


def main() -> None:
    rows = [json.dumps({"instruction": f"Double {n}. " * 10, "output": f"It is {2 * n}."}) for n in range(ROWS)]
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in (("rows.jsonl", "\n".join(rows)), ("rows.json", f"[{','.join(rows)}]")):
            (path := Path(scratch) / name).write_text(text)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                time, before, after = fresh.submit(staged, path).result()
            print(f"{name}, {len(text) >> 20} MiB: {time:.1f} s; the peak goes from {before:.0f} to {after:.0f} MiB")


if __name__ == "__main__":
    main()
