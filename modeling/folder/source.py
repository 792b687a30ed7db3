"""Turns what a user names as a model (a folder, an adapter, a hub name) into local folders."""

import functools
import hashlib
import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

import conf
from conf.errors import InputError
from conf.schema import ModelSettings
from modeling.folder.confinement import check_path, check_references
from modeling.folder.manifest import Manifest, read_manifest, sha256

ADAPTER_CONFIG, ADAPTER_WEIGHTS, PIPELINE_INDEX = "adapter_config.json", "adapter_model.safetensors", "model_index.json"
GENERATION_CONFIG = "generation_config.json"
PLAIN_PATH = "plain_path.txt"  # in a folder whose model failed its proof with our shortcuts; it holds the cause
BASE = "base"  # the folder for the weights, inside one that keeps its adapter apart from them
SHIPPED, BASES = "seatrial:", Path(conf.__file__).parent / "bases"  # shapes without weights
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# The default base, at the commit that its settings were tuned on. Once cached, a commit needs no network.
_PINNED = {ModelSettings.base: "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
_WANTED = ["*.json", "*.jsonl", "*.jinja", "*.txt", "*.model", "*.safetensors"]  # never code or pickles
_TOKENIZER = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*.model",
    "*_tokens*.json",
    "chat_template.*",
    "*processor_config.json",
)
_UNWANTED = ["*/*", "consolidated*"]


@dataclass(frozen=True)
class Source:
    folder: Path  # the one that was named: its tokenizer and head win over the base's
    weights: Path  # the full weights: `folder` itself, or an adapter's base
    base: str
    base_revision: str
    manifest: Manifest | None
    forced_plain: bool = False
    as_decoder: bool = False  # an encoder is read as a causal model, as runs before format 3 read it

    @property
    def adapter(self) -> Path | None:
        return self.folder if (self.folder / ADAPTER_CONFIG).exists() else None

    @property
    def is_plain(self) -> bool:
        """Returns whether the model must compute with its library's own code alone."""
        return self.forced_plain or (self.folder / PLAIN_PATH).exists()

    @property
    def network(self) -> Path:
        """Returns the folder with the config and the weights of what is tuned and quantised."""
        return (
            self.folder_with("transformer") / "transformer"
            if (self.weights / PIPELINE_INDEX).exists()
            else self.weights
        )

    def folder_with(self, file: str) -> Path:
        """Returns the folder to read `file` from."""
        return self.folder if (self.folder / file).exists() else self.weights

    def copy_adapter(self, to: Path) -> None:
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if self.adapter else ():
            shutil.copyfile(self.folder / name, to / name)

    def copy_tokenizer(self, to: Path) -> None:
        for pattern in _TOKENIZER:
            for path in self.folder_with("tokenizer_config.json").glob(pattern):
                shutil.copyfile(path, to / path.name)

    def copy_file(self, name: str, to: Path) -> None:
        """Copies a file that a model need not have."""
        if (path := self.folder_with(name) / name).exists():
            shutil.copyfile(path, to / name)


def stored_source(folder: Path) -> Source:
    """Opens a self-contained folder that Seatrial wrote, and whose hashes need no check or have had it."""
    return Source(folder, folder / BASE if _is_whole(folder / BASE) else folder, str(folder), "", read_manifest(folder))


def open_source(name: str | Path, revision: str | None = None, allowed: Sequence[str] | None = None) -> Source:
    """Downloads what is missing and checks every recorded hash. `allowed` confines it to those folders."""
    try:
        source = _open(str(name), revision, allowed)
        if _is_whole(source.folder):
            return source
        if source.manifest and _is_whole(weights := source.folder / BASE):
            return Source(source.folder, weights, str(weights), _weights_hash(weights, None), source.manifest)
        if not (source.adapter or source.manifest):
            raise InputError(f"{name} is not a model: it has no config.json, {PIPELINE_INDEX} or {ADAPTER_CONFIG}.")
        config = json.loads((source.folder / ADAPTER_CONFIG).read_bytes()) if source.adapter else {}
        named = config.get("base_model_name_or_path"), config.get("revision")
        base_name, revision = (source.manifest.base, source.manifest.base_revision) if source.manifest else named
        if not base_name:
            raise InputError(f"{name} names no base: set base_model_name_or_path in {ADAPTER_CONFIG}.")
        base = _open(base_name, revision, allowed)
    except json.JSONDecodeError as error:
        raise InputError(f"A JSON file of {name} is damaged ({error}): restore it from a good copy.") from None
    if base.adapter or not _is_whole(base.folder):
        raise InputError(f"The base of {name}, {base.base}, is not a full model.")
    if source.manifest and base.base_revision != revision:
        raise InputError(f"{name} was trained on other weights than {base.base} now holds: restore them.")
    return Source(source.folder, base.folder, base.base, base.base_revision, source.manifest)


def _is_whole(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / PIPELINE_INDEX).exists()


def _open(name: str, revision: str | None, allowed: Sequence[str] | None) -> Source:
    if shipped := next((folder for folder in BASES.iterdir() if name == SHIPPED + folder.name), None):
        return Source(shipped, shipped, name, _weights_hash(shipped, None), None)
    folder, commit = Path(name).expanduser().absolute(), None
    # A stranger has no working folder here, so what looks like a hub name is one.
    on_disk = allowed is None and (folder.exists() or ("/" in name and folder.parent.is_dir()))
    if HUB_NAME.fullmatch(name) and not on_disk:
        folder = _download(name, revision or _PINNED.get(name))
        commit = folder.name
    else:
        name = str(folder)
        for path in [folder, *folder.rglob("*")] if allowed is not None else ():
            check_path(str(path), allowed or ())
        if not folder.is_dir():
            raise InputError(f"There is no model folder {folder}.")
        if (folder / "run.json").exists() and (folder / "model").is_dir():  # a run stands for its model
            name = str(folder := folder / "model")
    if allowed is not None:
        check_references(folder)
    if manifest := read_manifest(folder):
        manifest.verify(folder)
    pickled = any(folder.glob("transformer/*.bin")) and not any(folder.glob("transformer/*.safetensors"))
    if pickled or ((folder / "config.json").exists() and not any(folder.glob("*.safetensors"))):
        raise InputError(f"{name} has no safetensors weights: convert them, since pickles can run code.")
    return Source(folder, folder, name, commit or _weights_hash(folder, manifest), manifest)


def _download(name: str, revision: str | None) -> Path:
    try:
        fetch = functools.partial(snapshot_download, name, revision=revision)
        if (Path(fetch(allow_patterns=["config.json", PIPELINE_INDEX])) / PIPELINE_INDEX).exists():
            parts = ["*.json", "*.jsonl", "predictor.safetensors", *(f"*/{pattern}" for pattern in _WANTED)]
            return Path(fetch(allow_patterns=parts, ignore_patterns=["*fp16*", "text_encoders/*"]))
        return Path(fetch(allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
    except Exception as error:  # the hub's errors, and those of whichever HTTP client it uses
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder, and the hub did not give it: {cause}") from None


def _weights_hash(folder: Path, manifest: Manifest | None) -> str:
    known = manifest.files if manifest else {}
    paths = folder.rglob("*.safetensors") if (folder / PIPELINE_INDEX).exists() else folder.glob("*.safetensors")
    digests = [known.get(path.relative_to(folder).as_posix()) or sha256(path) for path in sorted(paths)]
    return "sha256:" + hashlib.sha256("".join(digests).encode()).hexdigest()


def locate(name: str) -> str:
    """Returns the name as any working folder understands it."""
    return str(Path(name).expanduser().absolute()) if Path(name).expanduser().is_dir() else name
