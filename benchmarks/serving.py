"""`python -m benchmarks.serving [MODEL]`: FP4 over HTTP beside `transformers serve`, then five times too much load.

Both get the same requests and render the same `readout` prompts. No two requests have the same state.
"""

import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from transformers import TokenizersBackend

from benchmarks import servers
from benchmarks.timing import seconds
from conf.body import Body
from conf.schema import ModelSettings
from load_tests.report import read_samples, summarise
from load_tests.runner import LOCUSTFILE
from modeling.folder.source import open_source
from modeling.kinds.samples import PROSE
from modeling.network.loading import load_tokenizer

SHORT, LONG = 12, 280  # tokens of a state
TOPICS = "money", "travel", "food", "software", "health", "the weather", "a delivery", "science"
CLIENTS, OVERLOAD, OVERLOAD_S = 8, 5, 20


class Client:
    def __init__(self, url: str, model: str, tokenizer: TokenizersBackend) -> None:
        self._http, self._model, self._tokenizer = httpx.Client(base_url=url, timeout=300), model, tokenizer
        self._text, self._random = tokenizer.encode(" ".join(PROSE.read_text().split())), random.Random(0)
        self._starts = iter(self._random.sample(range(len(self._text) - LONG), 1000))

    def body(self, tokens: int, questions: int) -> Body:
        state = self._tokenizer.decode(self._text[(start := next(self._starts)) : start + tokens]).strip()
        asked = {topic: {"type": "noul", "instructions": f"Is it about {topic}?"} for topic in TOPICS[:questions]}
        return {"model": self._model, "state": state, "questions": asked}

    def time(self, body: Body) -> float:
        return seconds(lambda: self._http.post("/v1/systemone", json=body).raise_for_status())

    def median_ms(self, tokens: int, questions: int, count: int) -> float:
        return 1000 * statistics.median([self.time(self.body(tokens, questions)) for _ in range(count + 1)][1:])

    def measure(self) -> dict[str, float]:
        """Milliseconds for a request."""
        figures = {
            "one question, short state": self.median_ms(SHORT, 1, 20),
            "one question, long state": self.median_ms(LONG, 1, 7),
            "eight questions, long state": self.median_ms(LONG, 8, 3),
        }
        bodies = [self.body(SHORT, 1) for _ in range(12 * CLIENTS)]
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(self.time, [self.body(SHORT, 1) for _ in range(CLIENTS)]))
            taken = seconds(lambda: list(clients.map(self.time, bodies)))
        return figures | {"eight clients, short states": 1000 * taken / len(bodies)}


def overload(url: str, client: Client, capacity: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        inputs, samples = Path(scratch) / "inputs", Path(scratch) / "samples"
        inputs.write_text("\n".join(json.dumps(client.body(SHORT, 1)) for _ in range(100)))
        rate = OVERLOAD * capacity
        command = [servers.BIN / "locust", "-f", LOCUSTFILE, "--headless", "--model=bench", f"--host={url}"]
        command += [
            f"--rate={rate}",
            f"--requests={OVERLOAD_S * rate:.0f}",
            f"--inputs={inputs}",
            f"--samples={samples}",
        ]
        for _ in range(2):
            before = servers.resident_mib(url)
            subprocess.run(list(map(str, command)), capture_output=True)
            found = sorted(read_samples(samples), key=lambda sample: str(sample.error))
            for error, group in itertools.groupby(found, lambda sample: sample.error):
                latencies = [sample.latency_ms for sample in group]
                print(
                    f"  {error or 'answered'}: {len(latencies)} requests, median {statistics.median(latencies):.0f} ms"
                )
            print(
                f"At {rate:.0f} requests/s for {OVERLOAD_S} s ({summarise(found).requests} requests), memory went from "
                f"{before:,.0f} to {servers.resident_mib(url):,.0f} MiB."
            )
            print(f"Then a request took {client.median_ms(SHORT, 1, 5):.0f} ms.")


def main(model: str = ModelSettings.base) -> None:
    source = open_source(model)
    tokenizer, folder = load_tokenizer(source), str(source.folder)
    with servers.peer(servers.BIN / "transformers", "serve", folder, "--dtype", "float32") as url:
        theirs = Client(url, folder, tokenizer).measure()
    with servers.seatrial(model, "kind=decision", "precision=fp4") as url:
        ours = (client := Client(url, "bench", tokenizer)).measure()
        for case, ms in ours.items():
            print(f"{case}: {ms:.0f} ms against {theirs[case]:.0f} ms: {theirs[case] / ms:.2f}x")
        overload(url, client, 1000 / ours["eight clients, short states"])


if __name__ == "__main__":
    main(*sys.argv[1:])
