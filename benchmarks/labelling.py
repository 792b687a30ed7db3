"""`python -m benchmarks.labelling MODEL BANKING77_FOLDER`: `seatrial predict` beside eight HTTP clients.

Both use one stored submission. BANKING77 has 13,083 texts, so the rest of the 20,000 rows are some of them with their
words in another order. The clients send a random tenth of the rows, and their time leaves out all start-up.
"""

import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pandas
import psutil

from benchmarks import servers
from benchmarks.timing import seconds

ROWS, CLIENTS = 20_000, 8


def predict(home: str, texts: list[str]) -> tuple[float, int]:
    """Returns the seconds of the whole command, and its peak memory in MiB."""
    pandas.DataFrame({"text": texts}).to_csv(source := Path(home, f"{len(texts)}.csv"), index=False)
    line: list[str | Path] = [servers.BIN / "seatrial", "predict", "bench", source, source.with_suffix(".out.csv")]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(line, env=servers.environment(home)) as process:
        while process.poll() is None:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.2)
    assert process.returncode == 0
    return time.perf_counter() - started, peak >> 20


def main(model: str, banking77: str) -> None:
    chance = random.Random(0)
    texts = [text for split in ("train", "test") for text in pandas.read_csv(Path(banking77, f"{split}.csv")).text]
    texts += [" ".join(chance.sample(x.split(), len(x.split()))) for x in chance.sample(texts, ROWS - len(texts))]
    chance.shuffle(texts)
    with tempfile.TemporaryDirectory() as home:
        try:
            url = servers.run(home, "up", f"serve.port={servers.free_port()}", "watch.period_s=null")["url"]
            servers.run(home, "submit", model, "name=bench", *servers.OPEN_GATES)
            with httpx.Client(base_url=url, timeout=60) as client, ThreadPoolExecutor(CLIENTS) as clients:

                def ask(text: str) -> None:
                    client.post("/v1/systemone", json={"model": "bench", "state": text}).raise_for_status()

                over_http = ROWS // 10 / seconds(lambda: list(clients.map(ask, texts[: ROWS // 10])))
        finally:
            servers.run(home, "down")
        print(f"Over HTTP: {over_http:.1f} rows/s", flush=True)
        for count in (ROWS // 10, ROWS):
            taken, peak = predict(home, texts[:count])
            print(f"{count} rows: {count / taken:.1f} rows/s, {count / taken / over_http:.2f}x; {peak} MiB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
