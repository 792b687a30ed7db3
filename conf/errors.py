"""The failures that reach a user as one sentence and no traceback."""

import re

from seatrial.errors import CheckError as CheckError
from seatrial.errors import InputError as InputError


class OutageError(CheckError):
    """Reports that storage is away. Whatever failed for that reason is tried again, and no submission is blamed."""


# Libraries raise their own classes for these, and Ray wraps those, so only the system's words are common to all.
_SHORTAGES = {
    "No space left on device|disk is full|Disk quota exceeded": "The disk is full: free some, and try again.",
    "MemoryError|[Cc]an(not|'t) allocate memory|out of memory|running low on memory": (
        "There is too little memory: use a smaller or an FP4 model, or in training train.micro_batch_size, "
        "train.rematerialize=true or train.strategy=fsdp."
    ),
}


def shortage(error: BaseException | str) -> str | None:
    """Returns what to tell the user, if the disk or the memory ran out."""
    text = f"{type(error).__name__}: {error}"
    return next((message for words, message in _SHORTAGES.items() if re.search(words, text)), None)
