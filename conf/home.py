"""Where Seatrial keeps its state."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("SEATRIAL_HOME") or "~/.seatrial").expanduser().absolute()
