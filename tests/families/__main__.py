"""`python -m tests.families [FAMILY ...]` walks the families, and prints the table of `docs/families.md`."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

from tests.families.configs import families
from tests.families.walk import Outcome, walk

LIMIT_S = 300


def time_is_up(*_):
    raise SystemExit(f"it took over {LIMIT_S} s")


def isolated(family):
    """Runs in a process of its own, so that no family leaves anything behind for another."""
    logging.basicConfig()
    logging.getLogger("seatrial").setLevel(os.environ.get("LOG_LEVEL", "ERROR"))
    signal.signal(signal.SIGALRM, time_is_up)
    signal.alarm(LIMIT_S)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        os.environ["SEATRIAL_HOME"] = scratch
        try:
            outcome = walk(family, Path(scratch))
        except (Exception, SystemExit) as error:
            traceback.print_exc(-6)
            outcome = Outcome("crashed", repr(error)[:200])
    print(family, outcome.verdict, outcome.note, file=sys.stderr, flush=True)
    return outcome


def main():
    names, rows = sys.argv[1:] or families(), defaultdict(list)
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.families.preload"])
    with context.Pool(os.cpu_count(), maxtasksperchild=1) as pool:
        outcomes = pool.map(isolated, names, chunksize=1)
    for name, outcome in zip(names, outcomes, strict=True):
        note = "" if outcome.verdict == "not built" else outcome.note.replace("base ", "It ", 1)
        rows[outcome.verdict, note].append(f"`{name}`")
    print("| Result | Note | Count | Families |\n|---|---|---|---|")
    for (verdict, note), members in sorted(rows.items(), key=lambda row: (row[0][0] != "passed", row[0])):
        print(f"| {verdict} | {note} | {len(members)} | {', '.join(members)} |")
    counts = Counter(outcome.verdict for outcome in outcomes)
    print(f"\n{counts['passed']} of the {len(names) - counts['not built']} that transformers runs tiny passed.")
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    from tests.families.__main__ import main as importable  # its workers must be able to import what they run

    sys.exit(importable())
