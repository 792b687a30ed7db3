"""Runs each part in a process of its own, so that one that fails, hangs or spoils its device stops no other."""

import argparse
import importlib
import os
import subprocess
import sys
import time

# The seconds by which each part must have ended, counted from the start. What one leaves, the next may use.
DEADLINES = {"kernels": 100, "matmul": 200, "decode": 300, "prefill": 400, "training": 470}


def run_part(name: str, tiny: bool) -> None:
    os.environ["TRITON_INTERPRET"] = str(int(tiny))
    from benchmarks.gpu.rig import Rig  # Triton reads that variable as it is imported

    rig = Rig.interpreted() if tiny else Rig.on_gpu()
    print(f"\n== {name}, on {rig.backend.describe()}", flush=True)
    importlib.import_module(f"benchmarks.gpu.{name}").run(rig)
    rig.finish()


def passes(name: str, tiny: bool, seconds: float) -> bool:
    command = [sys.executable, "-m", "benchmarks.gpu", name, *(["--tiny"] if tiny else [])]
    try:
        return subprocess.run(command, timeout=None if tiny else seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"Out of time. `python -m benchmarks.gpu {name}` runs it to its end.", flush=True)
        return False


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("part", nargs="?", choices=DEADLINES, help="only this part, with no time limit")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes in Triton's interpreter; times mean nothing")
    arguments = parser.parse_args()
    if arguments.part:
        run_part(arguments.part, arguments.tiny)
        return 0
    started = time.monotonic()
    failed = [
        name for name, end in DEADLINES.items() if not passes(name, arguments.tiny, started + end - time.monotonic())
    ]
    print(f"\n{time.monotonic() - started:.0f} s. {'Failed: ' + ', '.join(failed) if failed else 'No part failed'}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
