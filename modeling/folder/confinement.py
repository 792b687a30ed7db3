"""Keeps a model that a stranger submitted from naming files outside the allowed folders."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from conf.errors import InputError

_CONFIGS = "config.json", "tokenizer_config.json", "*.index.json", "seatrial.json"


def check_path(name: str, allowed: Sequence[str]) -> None:
    """Refuses a path outside `allowed`. The answer is the same whether or not the path exists."""
    if "://" in name:
        inside = ".." not in name and any(name.startswith(f"{root.rstrip('/')}/") for root in allowed if "://" in root)
    else:
        path = Path(name).expanduser().resolve()
        inside = any(path.is_relative_to(Path(root).expanduser().resolve()) for root in allowed if "://" not in root)
    if not inside:
        raise InputError(f"{name} is outside the allowed folders: the operator can add it to serve.allowed_folders.")


def check_references(folder: Path) -> None:
    """Loaders open the files that these configs name, wherever those are."""
    for path in (path for pattern in _CONFIGS for path in folder.rglob(pattern)):
        config = json.loads(path.read_bytes())
        for key, value in config.items() if isinstance(config, dict) else ():
            if key.endswith(("file", "files", "weight_map", "_weights")):
                for name in _strings(value):
                    if "/" in name and (path.parent / name).exists() and _leaves(name):
                        raise InputError(f"{path.name} names a file outside its folder, under '{key}'.")


def _leaves(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    items = value if isinstance(value, list) else [value]
    return (item for item in items if isinstance(item, str))
