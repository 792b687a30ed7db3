"""Renames settings. Old keys keep working in stored runs and submissions, in YAML files and on the command line.

To rename a key, change its field in `schema.py` and add it to `RENAMED`. Never give an old key a new meaning.
"""

RENAMED: dict[str, str] = {}  # old key -> the key that replaced it, oldest first
# What a submission that was stored before a key existed gets for it, where the default would change its replies.
BEFORE_THE_KEY: dict[str, object] = {"chat.repetition_penalty": 1.0}
# With these values, settings that were added later leave the name of a run's folder as it was.
UNHASHED: dict[str, object] = {"decision.prompt": "auto", "train.average": None, "train.patience": None}
UNHASHED |= {"distil.calibration_tokens": 24576, "distil.text_tokens": 128, "distil.keep_dense": []}
# The defaults of a recipe before format 3, by which its command finds and resumes a run of that time.
EARLIER_DEFAULTS: dict[str, dict[str, object]] = {
    "fusion": {"train.batch_size": 64, "train.head_lr": 2e-3, "train.lr": 1e-3}
}


def current_key(key: str) -> str:
    for old, new in RENAMED.items():
        if key == old:
            key = new
    return key


def original_key(key: str) -> str:
    """Returns the key's first spelling, for hashes that must stay the same when it is renamed."""
    for old, new in reversed(RENAMED.items()):
        if key == new:
            key = old
    return key
