"""`python -m benchmarks.proof RUN`: the seconds that the proofs of one `seatrial run` take, on that run's model."""

import sys
import tempfile
from pathlib import Path

from benchmarks.timing import seconds
from conf.schema import Settings
from modeling.backends import machine
from modeling.export.writer import Export
from modeling.folder.source import open_source, stored_source
from modeling.kinds.lookup import kind_named, kind_of
from modeling.kinds.proof import prove_folder
from modeling.kinds.samples import read_samples


def main(run: str) -> None:
    """Each proof includes loading both copies, and runs in this process, whose kernels are already compiled."""
    machine.claim()
    source, settings = open_source(run), Settings()
    kind = kind_named(name := kind_of(source, None))
    export = Export(source, name, read_samples(source.folder, name))
    with tempfile.TemporaryDirectory() as scratch:
        print("BF16:", export.to_bf16(bf16 := Path(scratch) / "bf16"))
        print("FP4:", export.to_fp4(fp4 := Path(scratch) / "fp4", settings.quant).proof)
        dense = seconds(lambda: prove_folder(kind, bf16, kind.distance(source, settings), settings))
        packed = seconds(lambda: prove_folder(kind, fp4, kind.distance(stored_source(fp4), settings), settings))
    # Training, the BF16 conversion and the FP4 one each prove a dense model.
    print(f"a dense proof {dense:.1f} s, an FP4 one {packed:.1f} s: {3 * dense + packed:.1f} s in a run")


if __name__ == "__main__":
    main(*sys.argv[1:])
