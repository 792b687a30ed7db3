"""Runs each part in a process of its own, so that one that fails, hangs or spoils its device stops no other."""

import argparse
import importlib
import multiprocessing
import os
import sys
import time

# The seconds by which each part must have ended, counted from the start. What one leaves, the next may use.
DEADLINES = {"kernels": 100, "matmul": 200, "decode": 300, "prefill": 400, "training": 470}
TINY_S = 600  # for each part


def run_part(name: str, tiny: bool) -> None:
    from benchmarks.gpu.rig import Rig  # Triton reads TRITON_INTERPRET as it is imported

    rig = Rig.interpreted() if tiny else Rig.on_gpu()
    print(f"\n== {name}, on {rig.backend.describe()}", flush=True)
    importlib.import_module(f"benchmarks.gpu.{name}").run(rig)
    rig.finish()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(DEADLINES)}, with no time limit; unset: all")
    parser.add_argument(
        "--tiny", action="store_true", help="tiny sizes in Triton's interpreter: its times mean nothing"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(DEADLINES):
        parser.error(f"there is no part {unknown.pop()}")
    os.environ["TRITON_INTERPRET"] = str(int(arguments.tiny))
    started, failed = time.monotonic(), []
    for name in arguments.parts or DEADLINES:
        process = multiprocessing.get_context("spawn").Process(target=run_part, args=(name, arguments.tiny))
        process.start()
        left = TINY_S if arguments.tiny else started + DEADLINES[name] - time.monotonic()
        process.join(None if arguments.parts else left)
        if process.is_alive():
            process.kill()
            process.join()
            print(f"Out of time. `python -m benchmarks.gpu {name}` runs it to its end.", flush=True)
        if process.exitcode:
            failed.append(name)
    print(f"\n{time.monotonic() - started:.0f} s. {'Failed: ' + ', '.join(failed) if failed else 'No part failed'}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
