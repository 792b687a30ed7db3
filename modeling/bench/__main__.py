"""`python -m modeling.bench CONFIG`: BF16 beside FP4 on random weights. It needs only the tensor libraries."""

import argparse
import json
from pathlib import Path

from conf.schema import EngineSettings
from modeling.bench import compare, measure

OPTIONS = "fused_gemm", "tree_kernel", "cuda_graphs"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a transformers config.json, or its folder")
    parser.add_argument("--seconds", type=float, default=measure.MIN_SECONDS, help="least time for each batch size")
    parser.add_argument("--json", type=Path, help="write every measurement here")
    for option in OPTIONS:
        parser.add_argument(
            f"--{option.replace('_', '-')}", action=argparse.BooleanOptionalAction, help=f"set engine.{option}"
        )
    given = parser.parse_args(arguments)
    if not given.config.exists():
        parser.error(f"There is no {given.config}.")
    engine = EngineSettings(**{option: getattr(given, option) for option in OPTIONS})
    report = compare.compare_random(given.config, engine, given.seconds)
    for label, *cells in report.rows():
        print(label.ljust(24), *(cell.rjust(12) for cell in cells))
    print(*report.notes(), sep="\n")
    if given.json:
        given.json.write_text(json.dumps(report.to_json(), indent=1))


if __name__ == "__main__":
    main()
