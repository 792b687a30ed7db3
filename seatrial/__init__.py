"""Seatrial from Python. docs/python.md is its manual.

The other packages have plain names, which a user's files may have too, so nothing here imports them.
"""

from seatrial.api import Run, Submission, evaluate, predict, run, submit, train
from seatrial.errors import CheckError, InputError
from seatrial.model import Model, load

__all__ = [
    "CheckError",
    "InputError",
    "Model",
    "Run",
    "Submission",
    "evaluate",
    "load",
    "predict",
    "run",
    "submit",
    "train",
]
