"""Decides what of the home's runs no submission needs, and removes it."""

import contextlib
import json
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from conf.errors import InputError
from registry import runs
from registry.submission import Status, Submission
from train.run.folder import CHECKPOINTS, RunFolder
from train.run.lock import only_trainer

NEEDED_BY = Status.PENDING, Status.DEPLOYED, Status.INACTIVE
REFERENCES = (
    "model.base",
    "rl.reward",
    "chat.reward",
    "quant.distilled",
    "data.train",
)  # settings that may lead into a run
REMOVING = ".removing-"


@dataclass(frozen=True)
class Removal:
    name: str
    run: str
    part: str  # "run", or "checkpoints" of a finished run that stays
    size_bytes: int


def removals(home: Path, submissions: Iterable[Submission], only: Collection[Path] = ()) -> list[Removal]:
    """Considers the runs that lie in the home itself and are not being trained, or `only` some of them."""
    known = {folder.resolve(): folder for folder in runs.folders(home)}
    own = [x for x in known.values() if x.parent == home / "runs" and not x.is_symlink() and not _is_training(x)]
    chosen = [folder for folder in own if not only or folder.resolve() in {one.resolve() for one in only}]
    names = [name for submission in submissions for name in _names_in(submission)]
    names += [str(folder) for folder in known.values() if folder not in chosen]
    needed = set[Path]()
    while names:  # a run that stays needs the run of its base
        path = Path(names.pop()).resolve()
        for folder in {known[above] for above in (path, *path.parents) if above in known} - needed:
            needed.add(folder)
            with contextlib.suppress(ValueError, KeyError):
                names += _references(json.loads((folder / runs.PLAN).read_bytes())["settings"])
    found = []
    for folder in chosen:
        if folder not in needed:
            found.append(Removal(folder.name, str(folder), "run", runs.size_of(folder)))
        elif (folder / runs.RESULT).exists() and (size := runs.size_of(folder / CHECKPOINTS)):
            found.append(Removal(folder.name, str(folder), CHECKPOINTS, size))
    return found


def _names_in(submission: Submission) -> list[str]:
    run = submission.figures.get("lineage", {}).get("run")
    return [submission.model, *_references(dict(submission.stored_settings)), *([str(run)] if run else [])]


def _references(settings: dict[str, object]) -> list[str]:
    return [name for key in REFERENCES if isinstance(name := settings.get(key), str)]


def _is_training(folder: Path) -> bool:
    try:
        with only_trainer(RunFolder(str(folder))):
            return False
    except InputError:
        return True


def remove(removal: Removal) -> None:
    """Renames first, so that a kill leaves no half of a run. Raises InputError if the run is being trained by now."""
    folder = Path(removal.run)
    aside = folder.with_name(REMOVING + folder.name)
    shutil.rmtree(aside, ignore_errors=True)
    with only_trainer(RunFolder(removal.run)):
        (folder / CHECKPOINTS if removal.part == CHECKPOINTS else folder).rename(aside)
    shutil.rmtree(aside)


def remove_leftovers(home: Path) -> None:
    for leftover in (home / "runs").glob(f"{REMOVING}*"):
        shutil.rmtree(leftover)
