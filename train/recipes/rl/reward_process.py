"""Runs a user's reward function: a line of JSON in, and a line out that holds a number or what went wrong.

It imports nothing of Seatrial's, so the user's own modules may have any name.
"""

import importlib
import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path


def _load(name: str) -> Callable[[str, object], float]:
    where, _, function = name.rpartition(":")
    if not where.endswith(".py"):
        return getattr(importlib.import_module(where), function)
    sys.path.insert(0, str(Path(where).parent))
    return runpy.run_path(where)[function]


def main(name: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the function prints
    try:
        function = _load(name)
        print(0, file=answers)
        for line in sys.stdin:
            print(json.dumps(float(function(*json.loads(line)))), file=answers)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename in (__file__, "<frozen runpy>") else f" ({frame.filename}, line {frame.lineno})"
        print(json.dumps(f"raised {type(error).__name__}: {error}"[:300] + place), file=answers)


if __name__ == "__main__":
    main(sys.argv[1])
