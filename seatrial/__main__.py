"""Keeps the user's folder off the import path, then runs the command line.

`ray job submit` and `python -m` put it there, where a `train.py`, `serve.py` or `conf/` would hide a package of ours.
"""

import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = "apps", "conf", "load_tests", "modeling", "quant", "registry", "serve", "train"


def _hides_ours(entry: str) -> bool:
    folder = Path(entry).resolve()
    return folder != ROOT and any((folder / name).is_dir() or (folder / f"{name}.py").exists() for name in PACKAGES)


def main() -> None:
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    hiding = set(filter(_hides_ours, [*inherited, sys.path[0]]))
    sys.path[:] = [entry for entry in sys.path if entry not in hiding]
    if "PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in inherited if entry not in hiding)

    from apps import cli
    from serve.ray_api import JOB_CONFIG

    if JOB_CONFIG in os.environ and _hides_ours("."):
        config = json.loads(os.environ[JOB_CONFIG])
        config["runtime_env"].pop("working_dir", None)
        os.environ[JOB_CONFIG] = json.dumps(config)
    cli.main()


if __name__ == "__main__":
    main()
