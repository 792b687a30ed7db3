"""`python -m benchmarks.history RUN`: `runs`, `status` and the page, with 1,000 runs and 2,000 submissions.

RUN is a finished run, whose files the others are links to. It needs Chromium.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks import servers
from conf.load import load
from modeling.folder import lineage
from modeling.folder.source import open_source
from registry.store import Registry
from registry.submission import Status

RUNS, SUBMISSIONS = 1000, 2000


def fill(home: Path, run: Path) -> None:
    first = shutil.copytree(run, home / "runs/run-0")
    for number in range(1, RUNS):
        shutil.copytree(first, home / f"runs/run-{number}", copy_function=os.link)
    registry, settings, origin = Registry(f"sqlite:///{home}/registry.db"), load(None), lineage.of(open_source(run))
    for number in range(SUBMISSIONS):
        id = registry.create(str(run), f"name{number % 50}", "fp4", settings).id
        registry.update(id, figures={"lineage": origin, "size_bytes": 1 << 27, "quality": {"accuracy": 0.9}})
        registry.move(id, Status.INACTIVE, "Replaced by a newer one.")


def main(run: str) -> None:
    with tempfile.TemporaryDirectory() as home:
        fill(Path(home), Path(run))
        try:
            url = servers.run(home, "up", f"serve.port={servers.free_port()}")["url"]
            for command in (["runs"], ["runs", "--json"], ["status"], ["status", "--json"]):
                started = time.monotonic()
                subprocess.check_output(
                    [servers.BIN / "seatrial", *command], env=servers.environment(home), stderr=subprocess.DEVNULL
                )
                print(f"seatrial {' '.join(command)}: {time.monotonic() - started:.2f} s")
            with sync_playwright() as playwright:
                quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
                page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
                started = time.monotonic()
                page.goto(url)
                for part in ("#fleet table", "#runs table", "#curves svg"):
                    page.locator(part).first.wait_for()
                print(f"The page, with its fleet, runs and curves: {time.monotonic() - started:.2f} s")
        finally:
            servers.run(home, "down")


if __name__ == "__main__":
    main(*sys.argv[1:])
