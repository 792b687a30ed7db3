"""`python -m benchmarks.proof RUN BF16 FP4`: the seconds that the proofs of one `seatrial run` take.

BF16 and FP4 are the `model` folders among that run's artifacts.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import seconds
from conf.schema import Settings
from modeling.backends import machine
from modeling.folder.source import open_source, stored_source
from modeling.kinds.lookup import kind_named, kind_of
from modeling.kinds.proof import prove_folder


def main(run: str, bf16: str, fp4: str) -> None:
    """Each proof includes loading both copies, and the first of each precision compiles its kernels."""
    machine.claim()
    source, settings = open_source(run), Settings()
    kind = kind_named(kind_of(source, None))
    with tempfile.TemporaryDirectory() as scratch:
        one, other = (shutil.copytree(folder, Path(scratch) / name) for name, folder in (("bf16", bf16), ("fp4", fp4)))
        dense = seconds(lambda: print(prove_folder(kind, one, kind.distance(source, settings), settings)))
        packed = seconds(
            lambda: print(prove_folder(kind, other, kind.distance(stored_source(other), settings), settings))
        )
    # Training, the BF16 conversion and the FP4 one each prove a dense model.
    print(f"a dense proof {dense:.1f} s, an FP4 one {packed:.1f} s: {3 * dense + packed:.1f} s in a run")


if __name__ == "__main__":
    main(*sys.argv[1:])
