"""Divides a node's cores between the replicas that are busy.

A team of threads waits for its slowest member after every kernel. So one thread more than there are free cores does
not cost a share of the speed, but most of it.
"""

import contextlib
import fcntl
import math
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

from modeling.backends import machine
from quant.cpu.jit import on_each_thread

SEATS = 512
HEARTBEAT_S = 2.0  # a replica that is killed or frozen at work counts as busy for so long
LINGER_S = 0.02  # and one that has finished a batch, since its next usually follows at once
ADJUST_S, LOAD_S = 0.005, 0.1  # between two looks at the board, and at the machine's load
SPARE = 0.4  # of a core: other processes may use so much before a replica leaves that core to them


def threads_for(cores: int, busy: int, rank: int, free_cpus: float) -> int:
    """Returns the threads of the replica that has this `rank` among the `busy` ones."""
    share = cores // busy + (rank < cores % busy)
    return max(1, min(share, math.floor(free_cpus + SPARE)))


class Board:
    """Shares a file between a user's replicas on a node. Each has a seat there: the time until which it is busy."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        os.ftruncate(self._file, 8 * SEATS)
        self._until = np.frombuffer(mmap.mmap(self._file, 8 * SEATS), np.float64)
        self._seat = next((seat for seat in range(SEATS) if self._take(seat)), 0)

    def _take(self, seat: int) -> bool:
        """Locks the seat, and returns whether it was free.

        The system frees the lock when the process ends, however it ends.
        """
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, seat)
        except OSError:
            return False
        return True

    def announce(self, busy_until: float) -> None:
        self._until[self._seat] = busy_until

    def others(self, now: float) -> tuple[int, int]:
        """Returns how many other replicas are busy, and how many of those sit before this one."""
        busy = (self._until > now) & (self._until < now + 2 * HEARTBEAT_S)  # a later time is from before a reboot
        busy[self._seat] = False
        return int(busy.sum()), int(busy[: self._seat].sum())


class Load:
    """Measures the CPUs that all other processes, such as training and conversions, have lately left free."""

    def __init__(self, cpus: set[int]) -> None:
        self._cpus, self._free = cpus, float(len(cpus))
        self._time, self._used = time.monotonic(), self._used_by_others()

    def _used_by_others(self) -> float:
        mine = (times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus)
        return sum(times.user + times.nice + times.system for times in mine) - time.process_time()

    def free_cpus(self, now: float) -> float:
        if now - self._time >= LOAD_S:
            used = self._used_by_others()
            self._free = len(self._cpus) - (used - self._used) / (now - self._time)
            self._time, self._used = now, used
        return self._free


class CoreShare:
    """Sets the threads of the calling thread's team. With `fixed` threads it only tells the others when it is busy."""

    def __init__(self, fixed: int | None, board: Path | None = None) -> None:
        self._fixed, self._cores, self._cpus = fixed, machine.cores(), machine.allowed_cpus()
        self._board = Board(board or Path(tempfile.gettempdir()) / f"seatrial-cores-{os.getuid()}")
        self._load, self._adjusted, self._pinned = Load(self._cpus), -math.inf, False

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._adjusted = -math.inf
        self.adjust()
        try:
            yield
        finally:
            self._board.announce(time.monotonic() + LINGER_S)

    def adjust(self) -> None:
        if (now := time.monotonic()) - self._adjusted < ADJUST_S:
            return
        self._adjusted = now
        self._board.announce(now + HEARTBEAT_S)
        others, rank = self._board.others(now)
        self._use(self._fixed or threads_for(self._cores, others + 1, rank, self._load.free_cpus(now)))

    def _use(self, threads: int) -> None:
        """Sets the number of threads. A team that fills the machine gets a core for each member.

        After a pause between requests, a virtual machine's scheduler may leave them all on one core.
        """
        pins = sys.platform == "linux" and threads == len(self._cpus)
        if self._pinned and not pins:
            on_each_thread(lambda: os.sched_setaffinity(0, self._cpus))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        if pins and not self._pinned:
            free = list(self._cpus)
            on_each_thread(lambda: os.sched_setaffinity(0, {free.pop()}))
        self._pinned = pins
