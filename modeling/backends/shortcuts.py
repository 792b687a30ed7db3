"""A shortcut proves itself at load, against the plain path on the user's own model and device, or it stays off."""

import logging
import math
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

log = logging.getLogger("seatrial")

Built = TypeVar("Built")

ON = "on"
# Relative errors. Two right ways to compute a deep model in BF16 end a few percent apart; a wrong one, tens.
EXACT, ROUNDED = 1e-3, 0.08


class DisagreementError(Exception):
    pass


def check_close(found: Tensor, expected: Tensor, exact: bool = False, tolerance: float = ROUNDED) -> float:
    """Returns the relative error, if it is within the tolerance."""
    error = ((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)).item()
    if not error <= (EXACT if exact else tolerance):
        raise DisagreementError(f"it differs from the plain path by {error:.2g}")
    return error


def typical_error(found: Tensor, expected: Tensor) -> float:
    """Returns the relative error of the median row [rows, values], since rounding may send a token to another expert.

    A row's error is that of its length or of its peak, whichever is larger: one wrong logit hardly moves the length.
    """
    if found.shape != expected.shape or not found.isfinite().all():
        return math.inf
    found, expected = (x - x.mean(-1, keepdim=True) for x in (found.float().cpu(), expected.float().cpu()))
    errors = [(found - expected).norm(p, -1) / expected.norm(p, -1).clamp(min=1e-30) for p in (2, math.inf)]
    return errors[0].maximum(errors[1]).median().item()


class Shortcuts:
    def __init__(self) -> None:
        self.report: dict[str, str] = {}  # for each shortcut that applies: "on", or why it is off
        self._failed: set[str] = set()

    def attempt(
        self, name: str, build: Callable[[], Built], check: Callable[[Built], object], switch: bool | None = None
    ) -> Built | None:
        """Returns what `build` gives if it passes `check`, and else None.

        A `switch` overrides the outcome: False tries nothing, and True keeps a shortcut that disagrees.
        """
        if switch is False:
            self._note(name, "off by its setting")
            return None
        try:
            built = build()
            check(built)
        except Exception as error:  # a compiler, a driver or a kernel may raise anything
            if not switch:
                self.turn_off(name, _cause(error))
                return None
            if not isinstance(error, DisagreementError):
                raise
            self._warn(name, f"on by its setting, although {error}")
        self._note(name, ON)
        return built

    def turn_off(self, name: str, cause: str) -> None:
        self._warn(name, f"off, because {cause}")

    def _warn(self, name: str, state: str) -> None:
        if name not in self._failed:
            log.warning(f"The shortcut '{name}' is {state}.")
        self._note(name, state)
        self._failed.add(name)

    def _note(self, name: str, state: str) -> None:
        if name not in self._failed:  # one shortcut is tried for several layers, and a failure must not be hidden
            self.report[name] = state


def _cause(error: Exception) -> str:
    if isinstance(error, DisagreementError):
        return str(error)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"it failed with {type(error).__name__}: {last_line[:200].rstrip('.')}"
