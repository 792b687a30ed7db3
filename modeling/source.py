"""Turns what a user names as a model (a folder, an adapter, a hub name) into local folders."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from conf.errors import InputError
from modeling.manifest import Manifest, read_manifest, sha256

ADAPTER_CONFIG = "adapter_config.json"
_WANTED = ["*.json", "*.jsonl", "*.jinja", "*.txt", "*.model", "*.safetensors"]  # never code or pickles
_UNWANTED = ["*/*", "consolidated*"]


@dataclass(frozen=True)
class Source:
    folder: Path  # the one that was named: its tokenizer and head win over the base's
    weights: Path  # the full weights: `folder` itself, or an adapter's base
    base: str
    base_revision: str
    manifest: Manifest | None

    @property
    def adapter(self) -> Path | None:
        return self.folder if (self.folder / ADAPTER_CONFIG).exists() else None

    def holding(self, file: str) -> Path:
        """The folder to read `file` from."""
        return self.folder if (self.folder / file).exists() else self.weights


def open_source(name: str | Path, revision: str | None = None) -> Source:
    """Downloads what is missing and checks every recorded hash."""
    folder, name, commit = _fetch(str(name), revision)
    if manifest := read_manifest(folder):
        manifest.verify(folder)
    if (folder / "config.json").exists():
        if not any(folder.glob("*.safetensors")):
            raise InputError(f"{name} has no safetensors weights: convert them, since pickles can run code.")
        return Source(folder, folder, name, commit or _weights_hash(folder, manifest), manifest)
    if not (folder / ADAPTER_CONFIG).exists():
        raise InputError(f"{name} is not a model: it has neither config.json nor {ADAPTER_CONFIG}.")
    adapter = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if manifest:
        base = open_source(manifest.base, manifest.base_revision)
        if base.base_revision != manifest.base_revision:
            raise InputError(f"{name} was trained on other weights than {base.base} now holds: restore them.")
    elif adapter.get("base_model_name_or_path"):
        base = open_source(adapter["base_model_name_or_path"], adapter.get("revision"))
    else:
        raise InputError(f"{folder / ADAPTER_CONFIG} names no base: set base_model_name_or_path in it.")
    if base.adapter:
        raise InputError(f"The base of {name}, {base.base}, is itself an adapter: name a full model.")
    return Source(folder, base.weights, base.base, base.base_revision, manifest)


def _fetch(name: str, revision: str | None) -> tuple[Path, str, str | None]:
    """The local folder, a name that means the same from any working folder, and the hub's commit."""
    if (folder := Path(name).expanduser().absolute()).is_dir():
        return folder, str(folder), None
    if folder.exists() or (Path(name).parent != Path() and folder.parent.is_dir()):
        raise InputError(f"There is no model folder {folder}.")
    try:
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=_WANTED, ignore_patterns=_UNWANTED)
        )
    except HFValidationError:
        raise InputError(f"There is no model folder {folder}.") from None
    except Exception as error:  # the hub's errors, and those of whichever HTTP client it uses
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder, and the hub did not give it: {cause}") from None
    return folder, name, folder.name


def _weights_hash(folder: Path, manifest: Manifest | None) -> str:
    known = manifest.files if manifest else {}
    digests = [known.get(path.name) or sha256(path) for path in sorted(folder.glob("*.safetensors"))]
    return "sha256:" + hashlib.sha256("".join(digests).encode()).hexdigest()
