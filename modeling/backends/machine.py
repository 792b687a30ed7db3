"""What this process may use of the machine that it runs on."""

import ctypes
import gc
import os
import platform
from importlib import metadata

import joblib
import psutil
import torch


def allowed_cpus() -> set[int]:
    """Returns those of the process. The calling thread may be pinned to one of them."""
    return os.sched_getaffinity(os.getpid()) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cores() -> int:
    """Returns the physical cores within this process's affinity and its container's quota.

    A second thread on a core only slows a matrix multiplication down.
    """
    allowed = joblib.cpu_count()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def claim(threads: int | None = None) -> None:
    """Sets up a process whose job is to compute."""
    torch.set_num_threads(threads or cores())
    if platform.libc_ver()[0] == "glibc":
        # Left alone, malloc hands each pass's activations back to the kernel and faults them in again.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def release_freed_memory() -> None:
    """Gives freed pages back to the system, such as those of the dense tensors that loading has packed."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def versions() -> dict[str, str]:
    wanted = {"seatrial", "torch", "transformers", "peft", "triton", "llvmlite", "ray"}
    found = {name: metadata.version(name) for name in sorted(wanted) if any(metadata.distributions(name=name))}
    return {"python": platform.python_version()} | found
