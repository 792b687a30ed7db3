"""The two failures that reach a user as one sentence and no traceback."""


class InputError(Exception):
    """A user's mistake. The message names the file, row or key, and the mend. Exit status 2."""


class CheckError(Exception):
    """A check or a stage did not pass. The message holds the figures. Exit status 1."""
