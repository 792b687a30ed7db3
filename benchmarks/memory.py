"""`python -m benchmarks.memory TABLE`: peak memory of reading, staging and two steps, at ten times the rows."""

import csv
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.loops import opened
from modeling import machine

ROWS = 5_000


def peak(table: str, rows: int) -> int:
    with Path(table).open(newline="") as source, tempfile.NamedTemporaryFile("w", suffix=".csv", newline="") as copy:
        header, *records = csv.reader(source)
        csv.writer(copy).writerows([header, *(records[7919 * index % len(records)] for index in range(rows))])
        copy.flush()
        with opened("decision", f"data.train={copy.name}") as loop:
            loop.step()
            loop.step()
            return max(machine.peak_memory(loop.device).values())


def main(table: str) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        few, many = (fresh.submit(peak, table, rows).result() / 2**20 for rows in (ROWS, 10 * ROWS))
    print(f"{few:,.0f} MiB for {ROWS:,} rows and {many:,.0f} MiB for {10 * ROWS:,}: {many / few:.2f}x.")


if __name__ == "__main__":
    main(*sys.argv[1:])
