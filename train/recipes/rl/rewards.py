"""What a reply is worth: a match with the row's answer, a user's function, or a reward model."""

import contextlib
import json
import math
import re
import select
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.schema import Settings
from modeling.backends.base import Backend
from modeling.folder.source import locate, open_source
from modeling.kinds.chat.measures import MATCHES
from modeling.kinds.chat.reward import check_reward, load_reward
from train.data.chats import TaskRow
from train.distributed import PausedError

Rewards = Callable[[TaskRow, Sequence[str]], list[float]]  # of a row's replies

FUNCTION = re.compile(r"(?P<where>.+):(?P<name>[^\W\d]\w*)")


def located(name: str) -> str:
    """Returns `rl.reward` with its file or folder as an absolute path."""
    if not (function := FUNCTION.fullmatch(name)):
        return name if name in MATCHES else locate(name)
    if function["where"].endswith(".py"):
        return f"{Path(function['where']).expanduser().absolute()}:{function['name']}"
    return name


def check(settings: Settings) -> None:
    """Refuses a reward that cannot work, before any worker starts."""
    name = settings.rl.reward
    if FUNCTION.fullmatch(name):
        try:
            UserFunction(name, settings.rl.reward_timeout_s).start()
        except PausedError as error:
            raise InputError(str(error)) from None
    elif name not in MATCHES:
        check_reward(open_source(name), settings.chat)


def open_rewards(settings: Settings, backend: Backend) -> Rewards:
    name = settings.rl.reward
    if read := MATCHES.get(name):
        return lambda row, replies: [float(read(reply) == read(row["fields"]["answer"])) for reply in replies]
    if FUNCTION.fullmatch(name):
        return UserFunction(name, settings.rl.reward_timeout_s)
    rate = load_reward(open_source(name), settings.engine, settings.chat, backend).rate
    return lambda row, replies: rate(
        [[*row["input"]["messages"], {"role": "assistant", "content": r}] for r in replies]
    )


class UserFunction:
    """Calls a reward function in a process of its own, which can be ended whatever it hangs in."""

    LOAD_S = 60  # at least

    def __init__(self, name: str, timeout_s: float) -> None:
        self._name, self._timeout_s = name, timeout_s
        self._process: Any = None

    def start(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("reward_process.py")), self._name]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._end = weakref.finalize(self, _end, self._process)
        self._answer(max(self.LOAD_S, self._timeout_s), "while it loaded")

    def __call__(self, row: TaskRow, replies: Sequence[str]) -> list[float]:
        if not self._process:
            self.start()
        return [self._reward(reply, row) for reply in replies]

    def _reward(self, reply: str, row: TaskRow) -> float:
        with contextlib.suppress(BrokenPipeError):  # its end shows as an empty answer
            self._process.stdin.write(json.dumps([reply, row["fields"]]).encode() + b"\n")
            self._process.stdin.flush()
        where = f"on the reply {reply[:60]!r} to {row['input']['messages'][-1]['content'][:60]!r}"
        if not math.isfinite(value := self._answer(self._timeout_s, where)):
            raise PausedError(f"The reward function {self._name} returned {value} {where}.")
        return value

    def _answer(self, timeout_s: float, where: str) -> float:
        answer: float | str = f"took longer than {timeout_s:g} s (rl.reward_timeout_s)"
        if select.select([self._process.stdout], [], [], timeout_s)[0]:
            answer = json.loads(self._process.stdout.readline() or '"ended its process"')
        if isinstance(answer, str):
            self._end()
            self._process = None
            raise PausedError(f"The reward function {self._name} {answer} {where}.")
        return answer


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
