"""The two failures that Seatrial explains in a sentence. They are here so that a user's program can catch them."""


class InputError(Exception):
    """Reports a user's mistake, with exit status 2. The message names the file, row or key, and the fix."""


class CheckError(Exception):
    """Reports a check or a stage that did not pass, with exit status 1. The message holds the figures."""
