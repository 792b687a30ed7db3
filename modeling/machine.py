"""What this process runs on, and how much of it it uses."""

import ctypes
import gc
import os
import platform
import resource
import sys
from importlib import metadata
from pathlib import Path

import psutil
import torch

from conf.errors import InputError
from quant.cpu.jit import on_each_thread


def cores() -> int:
    """Physical cores that this process may use: a second thread on a core only slows a product down."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def claim(threads: int | None = None) -> None:
    """Sets up a process whose job is to compute."""
    torch.set_num_threads(threads or cores())
    if platform.libc_ver()[0] == "glibc":
        # Left alone, malloc hands each pass's activations back to the kernel and faults them in again.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def pin_threads() -> None:
    """If the calling thread's team fills the machine, gives each member a core of its own.

    After a pause between requests, a virtual machine's scheduler may wake them all on one core and leave them there.
    """
    if sys.platform == "linux" and len(free := list(os.sched_getaffinity(0))) == torch.get_num_threads():
        on_each_thread(lambda: os.sched_setaffinity(0, {free.pop()}))


def release_freed_memory() -> None:
    """After loading: the dense tensors that were packed are gone, and their pages should be too."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_room(folder: Path) -> None:
    """Before weights are loaded for a CPU, where the system would end a process that outgrows it without a word."""
    needed, free = sum(path.stat().st_size for path in folder.glob("*.safetensors")), psutil.virtual_memory().available
    if (limit := Path("/sys/fs/cgroup/memory.max")).exists() and (most := limit.read_text().strip()).isdigit():
        free = min(free, int(most))
    if needed > free and not torch.cuda.is_available():
        raise InputError(
            f"The weights in {folder} take {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of memory are free: "
            "use a smaller or an FP4 model, or a larger machine."
        )


def peak_memory(device: torch.device) -> dict[str, int]:
    if device.type == "cuda":
        return {
            "peak_allocated_bytes": torch.cuda.max_memory_allocated(device),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
    if sys.platform == "linux":  # there, getrusage also counts the process that started this one
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return {"peak_rss_bytes": int(status["VmHWM"].split()[0]) * 1024}
    return {"peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    wanted = {"seatrial", "torch", "transformers", "peft", "triton", "llvmlite", "ray"}
    found = {name: metadata.version(name) for name in sorted(wanted) if any(metadata.distributions(name=name))}
    return {"python": platform.python_version()} | found
